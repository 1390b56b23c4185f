#pragma once

#include "common/rpc/connection.h"
#include "common/rpc/server.h"

namespace gradweld {

// Serves one Collect call, by joining its job as an ordinary rank on the caller's behalf.
absl::Status ServeCollect(const CoordinatorTarget& coordinator, CollectStream& stream);

}  // namespace gradweld
