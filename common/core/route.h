#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/core/buffer.h"
#include "common/core/dtype.h"
#include "common/core/optimizer.h"

namespace gradweld {

using JobId = uint64_t;
using RouteId = uint64_t;

// Every tensor is cut into blocks of this many elements, counted from its own start. Shards and
// chunks hold whole blocks and each block has one norm partial, so no cut can change a result.
inline constexpr int64_t kBlockElements = 4096;

// Slices take up a multiple of this many elements, so kernels need no tail case for state.
inline constexpr int64_t kPaddingElements = 32;

// The most that one operation takes.
inline constexpr size_t kMaxTensors = 1 << 20;
inline constexpr int64_t kMaxOperationBytes = int64_t{1} << 44;

struct TensorSpec {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  int moments = 0;

  int64_t count() const;
  int64_t bytes() const { return count() * SizeOf(dtype); }
  // Whether its type is known, and its shape makes sense and is within the limit.
  bool Valid() const;
  auto operator<=>(const TensorSpec&) const = default;

  template <class Archive>
  void Fields(Archive& archive) {
    archive(dtype, shape);
  }
};

// What a rank asks the coordinator to seal: an optimizer's parameters.
struct RouteSpec {
  Rule rule = Rule::kAdam;
  // Whether workers hold the summed gradient: between the two phases of a clipped step, or from
  // the time it is shipped.
  bool keeps_sum = false;
  std::vector<TensorSpec> tensors;
  // Whether the job's one worker keeps each plane of a tensor in one piece, so that it can lend it.
  bool whole_planes = false;

  bool HasPlane(int tensor, int plane) const;
  // Of each element in the tensor's planes and sum.
  int64_t PlaneElementBytes(int tensor) const { return SizeOf(PrecisionOf(tensors[tensor].dtype)); }
  // What a worker holds for each element of the tensor.
  int64_t StateBytesPerElement(int tensor) const;
  auto operator<=>(const RouteSpec&) const = default;
};

// A run of whole blocks of one tensor, in elements.
struct Slice {
  int tensor = 0;
  int64_t begin = 0;
  int64_t count = 0;

  bool operator==(const Slice&) const = default;
};

// The slices that one lane owns. A lane is one Stream of one worker, as a job uses it.
using Shard = std::vector<Slice>;

// A sealed plan. An optimizer's Route only ever grows: a later one repeats the tensors and slices
// of its `base`, in the same order, and adds more.
struct Route {
  RouteId id = 0;
  RouteId base = 0;
  RouteSpec spec;
  std::vector<Shard> shards;  // One for each of the job's lanes.

  // Lane 0 leads every operation, even one of which it owns nothing.
  bool Involves(int lane) const {
    return lane == 0 || (lane < std::ssize(shards) && !shards[lane].empty());
  }
  int InvolvedLanes() const;
};

// For example "float32[768,512]".
std::string Describe(const TensorSpec& tensor);

// Shows the first difference between two ranks' specs, if there is one.
std::optional<std::string> DescribeDifference(int rank_a, const RouteSpec& a, int rank_b,
                                              const RouteSpec& b);

}  // namespace gradweld
