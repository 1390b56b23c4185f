#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/options.h"

namespace gradweld {

// A rank's Links to its job's lanes, by Channel.
struct Wiring {
  using Links = std::vector<std::unique_ptr<Link>>;

  Links steps;                            // For each lane, if the rank optimizes.
  Links bulk;                             // For each lane.
  Links control;                          // To lane 0.
  std::vector<std::string> worker_names;  // For each lane.
  DeviceId::Kind workers_kind = DeviceId::kCpu;
  absl::Status status;  // If not OK, these are the Links that were opened before the failure.
  std::string summary;  // Which transports were chosen, and why.
};

// Gives each lane the fastest Links that reach it, spread over `streams`.
Wiring Wire(const ClientOptions& options, const v1::Admission& admission, const Streams& streams);

}  // namespace gradweld
