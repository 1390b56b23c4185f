#pragma once

// A checksum that the CPU and a GPU compute alike. It notices accidents, not forgeries.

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

// The checksum is the sum of these over the 64-bit words, the last of them padded with zeros.
// Folding a full product lets every bit reach the others, so regular edits do not cancel out.
GW_PORTABLE uint64_t ChecksumTerm(uint64_t word, uint64_t index) {
  constexpr uint64_t kFactor = 0xbf58476d1ce4e5b9;
  const uint64_t keyed = word ^ (index * 0x9e3779b97f4a7c15);
  return (keyed * kFactor) ^ static_cast<uint64_t>((__uint128_t{keyed} * kFactor) >> 64);
}

GW_PORTABLE uint64_t WordAt(const std::byte* data, int64_t size, int64_t index) {
  uint64_t word = 0;
  const int64_t left = size - 8 * index;
  left >= 8 ? memcpy(&word, data + 8 * index, 8) : memcpy(&word, data + 8 * index, left);
  return word;
}

uint64_t HostChecksum(const std::byte* data, int64_t size);

}  // namespace gradweld
