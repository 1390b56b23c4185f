#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace gradweld {

struct CopyRow {
  std::byte* to;
  const std::byte* from;
  int64_t size;
};

// A copy between a tensor with strides and its contiguous form, on one device.
struct StridedCopy {
  struct Dimension {
    int64_t count = 1;
    int64_t stride = 0;  // In bytes.
  };

  // At least two, with neighbours merged where they can be. `strides` are in elements.
  static std::vector<Dimension> DimensionsOf(std::span<const int64_t> shape,
                                             std::span<const int64_t> strides,
                                             int64_t element_bytes);

  void RunOnHost() const;

  std::byte* packed = nullptr;
  std::byte* strided = nullptr;
  std::vector<Dimension> dimensions;
  int64_t element_bytes = 1;  // A power of two up to 16.
  bool packs = true;          // Otherwise it unpacks.
};

}  // namespace gradweld
