#pragma once

// A lane's side of reading and loading optimizer state. The state crosses the Link one plane at a
// time, in chunks, between host memory on both ends.

#include "common/core/protocol.h"
#include "worker/engine/workbench.h"

namespace gradweld {

// Bounds the copy that a Link with no window of its own would otherwise make of a whole shard.
inline constexpr int64_t kStateChunkElements = 1 << 20;

absl::StatusOr<std::vector<int64_t>> ReadSteps(Workbench& bench, const LaneRoute& route);

Task SendState(Workbench& bench, Link& link, const LaneRoute& route, const Verdict& verdict);

// `steps` has each tensor's step count.
Task ReceiveState(Workbench& bench, Link& link, const LaneRoute& route, const Verdict& verdict,
                  const std::vector<int64_t>& steps);

}  // namespace gradweld
