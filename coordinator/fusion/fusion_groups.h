#pragma once

#include <cstdint>
#include <vector>

#include "common/core/route.h"

namespace gradweld {

struct FusionOptions {
  int64_t max_bytes = 25 << 20;
  int max_tensors = 64;
};

// Consecutive tensors that are spread over the workers as one.
struct FusionGroup {
  int begin = 0;
  int end = 0;

  bool operator==(const FusionGroup&) const = default;
};

// Groups the tensors from `first` on. A group is sealed before the tensor that would overflow it,
// so a tensor over the size limit is a group of its own.
std::vector<FusionGroup> SealFusionGroups(const std::vector<TensorSpec>& tensors, int first,
                                          const FusionOptions& options = {});

}  // namespace gradweld
