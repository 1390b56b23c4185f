#include "common/rpc/fusion_policy.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/core/text.h"

namespace gradweld {

absl::StatusOr<Strategy> ParseStrategy(const std::string& name) {
  static constexpr std::array kNames{"none", "size", "count", "time", "adaptive"};
  const auto* found = std::ranges::find(kNames, name);
  if (found != kNames.end()) return static_cast<Strategy>(found - kNames.begin());
  return absl::InvalidArgumentError(
      "'" + Printable(name) +
      "' is not a fusion strategy. Use none, size, count, time or adaptive.");
}

v1::FusionPolicy DefaultFusionPolicy(const std::string& strategy) {
  v1::FusionPolicy policy;
  policy.set_strategy(strategy.empty() ? "size" : strategy);
  policy.set_max_bytes(25 << 20);
  policy.set_max_operations(64);
  policy.set_max_delay(0.01);
  policy.set_alignment(256);
  policy.set_min_bytes(256);
  policy.set_unified(false);
  policy.set_overlap(true);
  policy.set_enabled(true);
  return policy;
}

absl::Status CheckFusionPolicy(const v1::FusionPolicy& policy) {
  absl::Status status = ParseStrategy(policy.strategy()).status();
  const auto expect = [&](bool valid, const char* field, auto value, const char* range) {
    if (valid) return;
    status.Update(absl::InvalidArgumentError(
        absl::StrCat("fusion's ", field, " must be ", range, ", not ", value)));
  };
  expect(policy.max_bytes() > 0, "max_bytes", policy.max_bytes(), "positive");
  expect(policy.max_operations() > 0, "max_operations", policy.max_operations(), "positive");
  expect(policy.max_delay() >= 0 && policy.max_delay() <= 86400, "max_delay", policy.max_delay(),
         "from 0 to 86400 seconds");
  expect(std::has_single_bit<uint64_t>(policy.alignment()) && policy.alignment() > 0 &&
             policy.alignment() <= (1 << 20),
         "alignment", policy.alignment(), "a power of two up to 1 MiB");
  expect(policy.min_bytes() >= 0, "min_bytes", policy.min_bytes(), "0 or more");
  return status;
}

}  // namespace gradweld
