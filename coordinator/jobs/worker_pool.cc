#include "coordinator/jobs/worker_pool.h"

#include <algorithm>

namespace gradweld {
namespace {

// Every rank holds a socket for every lane, so a large cluster gives a job fewer of each worker's
// streams.
constexpr int kLaneBudget = 128;

}  // namespace

std::vector<Assignment> AssignWorkers(const WorkerPool& pool, v1::DeviceKind preferred) {
  const auto is_preferred = [&](const auto& entry) {
    return entry.second.info.device_kind() == preferred;
  };
  const bool any_preferred = std::ranges::any_of(pool, is_preferred);
  std::vector<Assignment> assignments;
  for (const auto& entry : pool) {
    if (is_preferred(entry) == any_preferred) assignments.push_back({.worker = entry.first});
  }
  int next_lane = 0;
  for (Assignment& assignment : assignments) {
    assignment.first_lane = next_lane;
    assignment.lanes = std::clamp(kLaneBudget / static_cast<int>(assignments.size()), 1,
                                  pool.at(assignment.worker).info.streams());
    next_lane += assignment.lanes;
  }
  return assignments;
}

}  // namespace gradweld
