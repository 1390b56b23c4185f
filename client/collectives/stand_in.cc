#include "client/collectives/stand_in.h"

#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "common/core/text.h"

namespace gradweld {
namespace {

// The two innermost dimensions go in tiles, so that a transposed tensor stays in the cache.
constexpr int64_t kTile = 32;

struct Dimension {
  int64_t count = 1;
  int64_t stride = 0;  // In bytes.
};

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

// At least two, with neighbours merged where they can be.
std::vector<Dimension> DimensionsOf(const Tensor& tensor) {
  std::vector<Dimension> dimensions;
  for (size_t i = 0; i < tensor.strides.size(); ++i) {
    const Dimension next{tensor.spec.shape[i], tensor.strides[i] * SizeOf(tensor.spec.dtype)};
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

}  // namespace

absl::StatusOr<StandIn> StandIn::For(Tensor& tensor, bool read, bool written) {
  const int64_t bytes = tensor.spec.bytes();
  void* const data = std::malloc(bytes);
  if (data == nullptr) {
    return absl::ResourceExhaustedError("cannot allocate " + FormatExactBytes(bytes));
  }
  StandIn result;
  result.copy_ = Buffer(data, bytes, std::free);
  result.read_ = read;
  result.written_ = written;
  result.original_ = std::exchange(tensor, {tensor.spec, result.copy_.data()});
  return result;
}

absl::Status StandIn::Fill(Copier& copier) const {
  if (!read_) return absl::OkStatus();
  if (original_.strides.empty()) {
    return copier.Copy(Extent({copy_.data(), copy_.size()}), 0,
                       Extent({original_.data, copy_.size(), original_.device}), 0, copy_.size());
  }
  Move<true>(copy_.data(), original_.data, DimensionsOf(original_), SizeOf(original_.spec.dtype));
  return absl::OkStatus();
}

void StandIn::Deliver() const {
  if (!written_) return;
  Move<false>(copy_.data(), original_.data, DimensionsOf(original_), SizeOf(original_.spec.dtype));
}

}  // namespace gradweld
