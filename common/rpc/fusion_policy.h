#pragma once

#include <string>

#include "common/rpc/messages.h"

namespace gradweld {

enum class Strategy : uint8_t { kNone, kSize, kCount, kTime, kAdaptive };

absl::StatusOr<Strategy> ParseStrategy(const std::string& name);

// With every field set. An empty `strategy` stands for the default one.
v1::FusionPolicy DefaultFusionPolicy(const std::string& strategy = "");

// Names the first field that is out of range.
absl::Status CheckFusionPolicy(const v1::FusionPolicy& policy);

}  // namespace gradweld
