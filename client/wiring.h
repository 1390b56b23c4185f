#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/options.h"
#include "client/port.h"

namespace gradweld {

// A rank's Ports to all of its job's lanes.
struct Wiring {
  std::vector<std::unique_ptr<Port>> ports;
  std::vector<std::string> worker_names;  // For each lane.
  bool all_lend = true;
  absl::Status status;  // If not OK, these are the Ports that were opened before the failure.
  std::string summary;  // Which transports were chosen, and why.
};

// Gives each lane the fastest Link that reaches it, spread over `streams`.
Wiring Wire(const ClientOptions& options, const v1::Admission& admission, const Streams& streams);

}  // namespace gradweld
