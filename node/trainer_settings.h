#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "common/core/status.h"

namespace gradweld {

// What a trainer's environment says.
struct TrainerSettings {
  // Also applies GRADWELD_LOG_LEVEL. An error names the variable.
  static absl::StatusOr<TrainerSettings> FromEnvironment(
      absl::Duration default_timeout = absl::Minutes(30));

  std::string address;                         // GRADWELD_ADDRESS. Empty: embedded.
  bool force_tcp = false;                      // GRADWELD_TRANSPORT
  std::string interface;                       // GRADWELD_INTERFACE
  absl::Duration timeout = absl::Minutes(30);  // GRADWELD_TIMEOUT
  std::optional<int> threads;                  // GRADWELD_THREADS
  std::string fusion_strategy;                 // GRADWELD_FUSION
  bool has_token = false;                      // GRADWELD_TOKEN
};

}  // namespace gradweld
