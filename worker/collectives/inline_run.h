#pragma once

#include <string>
#include <vector>

#include "common/collective/collective_route.h"
#include "worker/collectives/pending.h"

namespace gradweld {

// The job's ranks on their hosts, and one worker that does everything in one go. Sums by its Routes
// have the same bits as by the job's own.
Topology InlineTopology(const Topology& job);

// Runs a Route of that Topology on the attached inputs, and returns each party's outputs.
absl::StatusOr<std::vector<std::string>> RunInline(const CollectiveRoute& route,
                                                   const Pending& operation);

}  // namespace gradweld
