#pragma once

// A worker's streams and pools, as gRPC and Prometheus give them.

#include <vector>

#include "common/rpc/messages.h"
#include "common/telemetry/metrics.h"
#include "worker/streams/assignments.h"

namespace gradweld {

// Makes the changes that the request asks for, then reports.
absl::StatusOr<v1::StreamsReport> ManageStreams(Assignments& table,
                                                const v1::StreamsRequest& request);

std::vector<Metric> StreamMetrics(Assignments& table);

}  // namespace gradweld
