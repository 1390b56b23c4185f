#include "coordinator/placement/placement.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/core/text.h"

namespace gradweld {
namespace {

// Less work than this takes less time than waking another thread for it.
constexpr double kLeastElementsPerLane = 64 << 10;

// Dealing whole blocks can leave a lane this far over its share.
constexpr int64_t kLaneSlackBytes = 2 * kBlockElements * (kPlanes + 1) * SizeOf(DType::kFloat32);

struct Lane {
  int index;
  int worker;
  double share;
  double dealt = 0;
};

int64_t StateBytes(const RouteSpec& spec, int tensor, int64_t count) {
  return RoundUp(count, kPaddingElements) * spec.StateBytesPerElement(tensor);
}

absl::Status TooLarge(int64_t needed, int64_t free, const std::string& where) {
  return absl::ResourceExhaustedError(
      absl::StrCat("the optimizer state needs ", FormatExactBytes(needed), where,
                   FormatExactBytes(free), " free. Add workers or give them more --memory."));
}

// Each worker's fraction of the work. Those that fill up pass the rest on to the others.
std::vector<double> WorkerShares(const std::vector<WorkerRoom>& workers, int64_t needed) {
  const auto capacity = [&](int w) {
    if (needed == 0) return 1.0;
    const int64_t free = workers[w].free_bytes;
    const int64_t usable = free - std::min(free / 2, workers[w].lanes * kLaneSlackBytes);
    return static_cast<double>(usable) / static_cast<double>(needed);
  };
  std::vector<int> order(workers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int w) { return capacity(w) / workers[w].lanes; });

  int lanes = 0;
  for (const WorkerRoom& worker : workers) lanes += worker.lanes;
  std::vector<double> shares(workers.size());
  double left = 1;
  for (const int w : order) {
    shares[w] = std::min(capacity(w), left * workers[w].lanes / lanes);
    left -= shares[w];
    lanes -= workers[w].lanes;
  }
  for (double& share : shares) share /= 1 - left;  // A tight fit uses the slack too.
  return shares;
}

std::vector<Lane> ChooseLanes(const std::vector<WorkerRoom>& workers, int64_t needed,
                              int64_t elements) {
  const std::vector<double> shares = WorkerShares(workers, needed);
  std::vector<Lane> lanes;
  for (int w = 0, first = 0; w < std::ssize(workers); first += workers[w++].lanes) {
    if (shares[w] == 0) continue;
    const double worthwhile = shares[w] * static_cast<double>(elements) / kLeastElementsPerLane;
    const auto used = static_cast<int>(std::clamp<double>(worthwhile, 1, workers[w].lanes));
    for (int i = 0; i < used; ++i) lanes.push_back({first + i, w, shares[w] / used});
  }
  return lanes;
}

}  // namespace

absl::StatusOr<Placement> Place(const RouteSpec& spec, const std::vector<FusionGroup>& groups,
                                const std::vector<WorkerRoom>& workers) {
  int64_t needed = 0;
  int64_t elements = 0;
  for (const FusionGroup& group : groups) {
    for (int t = group.begin; t < group.end; ++t) {
      needed += StateBytes(spec, t, spec.tensors[t].count());
      elements += spec.tensors[t].count();
    }
  }
  Placement placement;
  int64_t free = 0;
  for (const WorkerRoom& worker : workers) {
    free += worker.free_bytes;
    placement.shards.resize(placement.shards.size() + worker.lanes);
    placement.state_bytes.push_back(0);
  }
  if (needed > free) return TooLarge(needed, free, " but the workers have ");

  // Work is weighed by its state, which is also what it costs in memory traffic.
  const auto weight = [&](int tensor, int64_t count) {
    return static_cast<double>(std::max(count, StateBytes(spec, tensor, count)));
  };
  std::vector<Lane> lanes = ChooseLanes(workers, needed, elements);
  double total = 0;
  for (const FusionGroup& group : groups) {
    for (int t = group.begin; t < group.end; ++t) total += weight(t, spec.tensors[t].count());
    auto lane = lanes.begin();
    for (int t = group.begin; t < group.end; ++t) {
      // An empty tensor still has a step count.
      if (spec.tensors[t].count() == 0) placement.shards[lane->index].push_back({t, 0, 0});
      for (int64_t begin = 0, end = spec.tensors[t].count(); begin < end;) {
        while (lane + 1 != lanes.end() && lane->dealt >= lane->share * total) ++lane;
        const double blocks =
            std::ceil((lane->share * total - lane->dealt) / weight(t, kBlockElements));
        const int64_t count =
            lane + 1 == lanes.end()
                ? end - begin
                : std::min(end - begin, static_cast<int64_t>(blocks) * kBlockElements);
        placement.shards[lane->index].push_back({t, begin, count});
        placement.state_bytes[lane->worker] += StateBytes(spec, t, count);
        lane->dealt += weight(t, count);
        begin += count;
      }
    }
  }
  for (size_t w = 0; w < workers.size(); ++w) {
    if (placement.state_bytes[w] > workers[w].free_bytes) {
      return TooLarge(placement.state_bytes[w], workers[w].free_bytes,
                      " on one worker, which has ");
    }
  }
  return placement;
}

}  // namespace gradweld
