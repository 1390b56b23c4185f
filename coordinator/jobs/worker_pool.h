#pragma once

#include <map>
#include <vector>

#include "common/rpc/server.h"

namespace gradweld {

struct WorkerRecord {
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

// Picks a job's workers: those on the trainers' kind of processor if there are any, else those on
// the other kind. Never both, since the two kinds round differently.
std::vector<Assignment> AssignWorkers(const WorkerPool& pool, v1::DeviceKind preferred);

}  // namespace gradweld
