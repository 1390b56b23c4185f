#pragma once

// A checksum that the CPU and a GPU compute alike, at the speed of memory. It notices accidents.

#include <cstdint>
#include <cstring>

#include "common/core/buffer.h"
#include "common/core/portable.h"

namespace gradweld {

struct ChecksumRow {
  const std::byte* data;
  int64_t size;
  uint64_t* total;  // Gains the checksum.
};

// The checksum is the sum of these over the 64-bit words, the last of them padded with zeros. The
// factor is odd, so a change to one word always shows, and differs by place, so a swap does too.
GW_PORTABLE uint64_t ChecksumTerm(uint64_t word, uint64_t index) {
  return (word ^ (word >> 32)) * (2 * index + 1);
}

GW_PORTABLE uint64_t WordAt(const std::byte* data, int64_t size, int64_t index) {
  uint64_t word = 0;
  const int64_t left = size - 8 * index;
  left >= 8 ? memcpy(&word, data + 8 * index, 8) : memcpy(&word, data + 8 * index, left);
  return word;
}

uint64_t HostChecksum(const std::byte* data, int64_t size);

}  // namespace gradweld
