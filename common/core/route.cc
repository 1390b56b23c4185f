#include "common/core/route.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

const char* NameOf(Rule rule) { return rule == Rule::kAdam ? "Adam" : "SGD"; }

}  // namespace

int64_t TensorSpec::count() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

bool TensorSpec::Valid() const {
  if (!IsKnown(dtype)) return false;
  auto size = static_cast<double>(SizeOf(dtype));
  return std::ranges::all_of(shape, [&](int64_t extent) {
    return extent >= 0 && (size *= static_cast<double>(extent)) <= kMaxOperationBytes;
  });
}

bool RouteSpec::HasPlane(int tensor, int plane) const {
  const TensorSpec& spec = tensors[tensor];
  return plane == kMasterPlane ? spec.dtype != PrecisionOf(spec.dtype) : plane < spec.moments;
}

int64_t RouteSpec::StateBytesPerElement(int tensor) const {
  int64_t planes = keeps_sum ? 1 : 0;
  for (int plane = 0; plane < kPlanes; ++plane) planes += HasPlane(tensor, plane) ? 1 : 0;
  return planes * PlaneElementBytes(tensor);
}

int Route::InvolvedLanes() const {
  int involved = 0;
  for (int lane = 0; lane < std::ssize(shards); ++lane) involved += Involves(lane) ? 1 : 0;
  return involved;
}

std::string Describe(const TensorSpec& tensor) {
  return absl::StrCat(NameOf(tensor.dtype), "[", absl::StrJoin(tensor.shape, ","), "]");
}

std::optional<std::string> DescribeDifference(int rank_a, const RouteSpec& a, int rank_b,
                                              const RouteSpec& b) {
  const auto sides = [&](const std::string& what, const auto& of_a, const auto& of_b) {
    return BothSides(what, rank_a, of_a, rank_b, of_b);
  };
  if (a.rule != b.rule) return sides("the update rule", NameOf(a.rule), NameOf(b.rule));
  const auto [x, y] = std::ranges::mismatch(a.tensors, b.tensors);
  if (x != a.tensors.end() && y != b.tensors.end()) {
    const std::string tensor = absl::StrCat("tensor ", x - a.tensors.begin());
    if (Describe(*x) != Describe(*y)) return sides(tensor, Describe(*x), Describe(*y));
    return sides("the number of moments (set by amsgrad or momentum) of " + tensor, x->moments,
                 y->moments);
  }
  if (a.tensors.size() != b.tensors.size()) {
    return sides("the number of tensors", a.tensors.size(), b.tensors.size());
  }
  if (a.keeps_sum != b.keeps_sum) {
    return sides("max_grad_norm", a.keeps_sum ? "set" : "None", b.keeps_sum ? "set" : "None");
  }
  return std::nullopt;
}

}  // namespace gradweld
