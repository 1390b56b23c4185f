#include "common/device/checksum.h"

namespace gradweld {

#ifdef __x86_64__
__attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#endif
uint64_t
HostChecksum(const std::byte* data, int64_t size) {
  constexpr int64_t kWords = kCacheLine / 8;
  constexpr int64_t kAhead = 4096;
  uint64_t sums[kWords] = {};
  int64_t index = 0;
  for (; index + kWords <= size / 8; index += kWords) {
    __builtin_prefetch(data + 8 * index + kAhead);
    uint64_t words[kWords];
    memcpy(words, data + 8 * index, sizeof words);
    for (int i = 0; i < kWords; ++i) sums[i] += ChecksumTerm(words[i], index + i);
  }
  uint64_t total = 0;
  for (const uint64_t sum : sums) total += sum;
  for (; 8 * index < size; ++index) total += ChecksumTerm(WordAt(data, size, index), index);
  return total;
}

}  // namespace gradweld
