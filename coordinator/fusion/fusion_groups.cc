#include "coordinator/fusion/fusion_groups.h"

#include "common/collective/fusion_buffer.h"

namespace gradweld {

std::vector<FusionGroup> SealFusionGroups(const std::vector<TensorSpec>& tensors, int first,
                                          const FusionOptions& options) {
  const FusionLimits limits{.bytes = options.max_bytes, .count = options.max_tensors};
  std::vector<FusionGroup> groups;
  FusionBuffer<int> buffer;
  const auto keep = [&](const FusionBuffer<int>::Group& group) {
    groups.push_back({group.items.front(), group.items.back() + 1});
  };
  for (int tensor = first; tensor < std::ssize(tensors); ++tensor) {
    buffer.Add(tensor, tensors[tensor].bytes(), limits, absl::Time(), keep);
  }
  if (!buffer.empty()) keep(buffer.Seal(SealReason::kFlush));
  return groups;
}

}  // namespace gradweld
