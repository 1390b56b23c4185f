#include "coordinator/jobs/worker_pool.h"

#include <algorithm>

namespace gradweld {
namespace {

// Every rank holds a socket for every lane, so a large cluster gives a job fewer of each worker's
// streams.
constexpr int kLaneBudget = 128;

}  // namespace

// A sixteenth stays for what steps work with.
int64_t WorkerRecord::Room() const {
  constexpr int64_t kMostWorkingBytes = int64_t{1} << 30;
  const int64_t budget = info.memory_bytes();
  return std::max<int64_t>(budget - std::min(budget / 16, kMostWorkingBytes) - reserved_bytes, 0);
}

std::vector<Assignment> AssignWorkers(const WorkerPool& pool, v1::DeviceKind preferred,
                                      bool required) {
  const auto is_preferred = [&](const auto& entry) {
    return entry.second.healthy() && entry.second.info.device_kind() == preferred;
  };
  const bool any_preferred = required || std::ranges::any_of(pool, is_preferred);
  std::vector<Assignment> assignments;
  for (const auto& entry : pool) {
    if (entry.second.healthy() && is_preferred(entry) == any_preferred) {
      assignments.push_back({.worker = entry.first});
    }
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
