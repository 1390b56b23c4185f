#include "common/device/strided_copy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

namespace gradweld {
namespace {

// The two innermost dimensions go in tiles, so that a transposed tensor stays in the cache.
constexpr int64_t kTile = 32;

using Dimension = StridedCopy::Dimension;

template <size_t kSize, bool kPacks>
void MovePlane(std::byte* packed, std::byte* strided, Dimension rows, Dimension columns) {
  const auto move = [](std::byte* own, std::byte* theirs, size_t size) {
    kPacks ? std::memcpy(own, theirs, size) : std::memcpy(theirs, own, size);
  };
  const int64_t width = std::cmp_equal(columns.stride, kSize) ? columns.count : kTile;
  for (int64_t top = 0; top < rows.count; top += kTile) {
    for (int64_t left = 0; left < columns.count; left += width) {
      const int64_t count = std::min(width, columns.count - left);
      for (int64_t row = top; row < std::min(top + kTile, rows.count); ++row) {
        std::byte* const own = packed + (row * columns.count + left) * kSize;
        std::byte* const theirs = strided + row * rows.stride + left * columns.stride;
        if (std::cmp_equal(columns.stride, kSize)) {
          move(own, theirs, count * kSize);
          continue;
        }
        for (int64_t i = 0; i < count; ++i)
          move(own + i * kSize, theirs + i * columns.stride, kSize);
      }
    }
  }
}

// Returns the end of what it has packed or unpacked.
template <bool kPacks>
std::byte* Move(std::byte* packed, std::byte* strided, std::span<const Dimension> dimensions,
                int64_t size) {
  if (dimensions.size() > 2) {
    for (int64_t i = 0; i < dimensions[0].count; ++i) {
      packed =
          Move<kPacks>(packed, strided + i * dimensions[0].stride, dimensions.subspan(1), size);
    }
    return packed;
  }
  constexpr std::array kMovers{MovePlane<1, kPacks>, MovePlane<2, kPacks>, MovePlane<4, kPacks>,
                               MovePlane<8, kPacks>, MovePlane<16, kPacks>};
  kMovers[std::countr_zero<uint64_t>(size)](packed, strided, dimensions[0], dimensions[1]);
  return packed + dimensions[0].count * dimensions[1].count * size;
}

}  // namespace

std::vector<Dimension> StridedCopy::DimensionsOf(std::span<const int64_t> shape,
                                                 std::span<const int64_t> strides,
                                                 int64_t element_bytes) {
  std::vector<Dimension> dimensions;
  for (size_t i = 0; i < strides.size(); ++i) {
    const Dimension next{shape[i], strides[i] * element_bytes};
    if (next.count == 1) continue;
    if (!dimensions.empty() && dimensions.back().stride == next.count * next.stride) {
      dimensions.back() = {dimensions.back().count * next.count, next.stride};
    } else {
      dimensions.push_back(next);
    }
  }
  while (dimensions.size() < 2) dimensions.insert(dimensions.begin(), Dimension());
  return dimensions;
}

void StridedCopy::RunOnHost() const {
  (packs ? Move<true> : Move<false>)(packed, strided, dimensions, element_bytes);
}

}  // namespace gradweld
