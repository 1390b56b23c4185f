#pragma once

#include <cstdint>
#include <vector>

#include "common/core/route.h"
#include "common/core/status.h"
#include "coordinator/fusion/fusion_groups.h"

namespace gradweld {

struct WorkerRoom {
  int lanes = 1;
  int64_t free_bytes = 0;
};

struct Placement {
  std::vector<Shard> shards;         // For each lane, the first worker's first.
  std::vector<int64_t> state_bytes;  // For each worker.
};

// Spreads each fusion group over the workers in proportion to their lanes, as far as their memory
// allows, so that all of them are busy with any run of groups. A small job uses fewer lanes of each
// worker. Fails with ResourceExhausted, giving the bytes needed and free.
absl::StatusOr<Placement> Place(const RouteSpec& spec, const std::vector<FusionGroup>& groups,
                                const std::vector<WorkerRoom>& workers);

}  // namespace gradweld
