#pragma once

#include <map>
#include <vector>

#include "common/rpc/server.h"

namespace gradweld {

struct WorkerRecord {
  bool healthy() const { return stats.fault().empty(); }
  // What is left of its budget for optimizer state.
  int64_t Room() const;

  v1::WorkerInfo info;
  v1::WorkerStats stats;
  uint64_t answered_ping = 0;
  int64_t reserved_bytes = 0;
};

using WorkerPool = std::map<PeerId, WorkerRecord>;

// A worker's part in one job.
struct Assignment {
  PeerId worker = 0;
  int first_lane = 0;
  int lanes = 0;
};

// Picks a job's workers among the healthy: those on the `preferred` kind of processor if there are
// any or it is `required`, else those on the other kind. Never both, since they round differently.
std::vector<Assignment> AssignWorkers(const WorkerPool& pool, v1::DeviceKind preferred,
                                      bool required);

}  // namespace gradweld
