#include "common/device/checksum.h"

namespace gradweld {

uint64_t HostChecksum(const std::byte* data, int64_t size) {
  constexpr int64_t kWords = kCacheLine / 8;
  constexpr int64_t kAhead = 4096;
  uint64_t total = 0;
  int64_t index = 0;
  while (index + kWords <= size / 8) {
    const std::byte* const line = data + 8 * index;
    __builtin_prefetch(line + kAhead);
#pragma GCC unroll 8
    for (int i = 0; i < kWords; ++i) total += ChecksumTerm(WordAt(line, kCacheLine, i), index++);
  }
  for (; 8 * index < size; ++index) total += ChecksumTerm(WordAt(data, size, index), index);
  return total;
}

}  // namespace gradweld
