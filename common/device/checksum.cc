#include "common/device/checksum.h"

namespace gradweld {

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
uint64_t
HostChecksum(const std::byte* data, int64_t size) {
  constexpr int64_t kRowBytes = 32;
  using Row = uint64_t __attribute__((vector_size(kRowBytes)));
  constexpr int64_t kWords = kRowBytes / 8;
  constexpr int64_t kAhead = 4096;
  // Summing the running sums weighs each row by its distance from the end, with no multiplying.
  Row sums{};
  Row sums_of_sums{};
  const int64_t rows = size / kRowBytes;
  for (int64_t i = 0; i < rows; ++i) {
    __builtin_prefetch(data + i * kRowBytes + kAhead);
    Row words;
    memcpy(&words, data + i * kRowBytes, sizeof words);
    sums += words ^ (words >> 32);
    sums_of_sums += sums;
  }
  uint64_t total = 0;
  int64_t index = rows * kWords;
  for (int i = 0; i < kWords; ++i) {
    total += sums[i] * (2 * (index + i) + 1) - 2 * kWords * sums_of_sums[i];
  }
  for (; 8 * index < size; ++index) total += ChecksumTerm(WordAt(data, size, index), index);
  return total;
}

}  // namespace gradweld
