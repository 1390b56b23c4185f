#include "coordinator/fusion/fusion_groups.h"

namespace gradweld {

std::vector<FusionGroup> SealFusionGroups(const std::vector<TensorSpec>& tensors, int first,
                                          const FusionOptions& options) {
  std::vector<FusionGroup> groups;
  int64_t bytes = 0;
  for (int tensor = first; tensor < std::ssize(tensors); ++tensor) {
    const int64_t size = tensors[tensor].bytes();
    if (groups.empty() || bytes + size > options.max_bytes ||
        tensor - groups.back().begin == options.max_tensors) {
      groups.push_back({tensor, tensor});
      bytes = 0;
    }
    ++groups.back().end;
    bytes += size;
  }
  return groups;
}

}  // namespace gradweld
