#include "node/trainer_settings.h"

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "common/core/text.h"
#include "common/rpc/fusion_policy.h"
#include "common/telemetry/log.h"
#include "common/transport/address.h"

namespace gradweld {
namespace {

constexpr int kMaxThreads = 1024;

// Calls `parse` with the variable's trimmed value, unless that is empty.
template <class Parse>
absl::Status Read(const char* name, Parse parse) {
  const char* raw = std::getenv(name);
  const std::string value(absl::StripAsciiWhitespace(raw == nullptr ? "" : raw));
  return value.empty() ? absl::OkStatus() : Annotate(name, parse(value));
}

absl::Status Expect(bool valid, const std::string& value, const std::string& wanted) {
  if (valid) return absl::OkStatus();
  return absl::InvalidArgumentError("'" + Printable(value) + "' is not " + wanted);
}

}  // namespace

absl::StatusOr<TrainerSettings> TrainerSettings::FromEnvironment(absl::Duration default_timeout) {
  TrainerSettings settings{.timeout = default_timeout};
  GW_TRY(Read("GRADWELD_LOG_LEVEL", SetLogLevel));
  GW_TRY(Read("GRADWELD_ADDRESS", [&](const std::string& value) {
    settings.address = value;
    return Address::Parse(value).status();
  }));
  GW_TRY(Read("GRADWELD_TRANSPORT", [&](const std::string& value) {
    const std::string lower = absl::AsciiStrToLower(value);
    settings.force_tcp = lower == "tcp";
    return Expect(settings.force_tcp || lower == "auto", value, "auto or tcp");
  }));
  GW_TRY(Read("GRADWELD_INTERFACE", [&](const std::string& value) {
    settings.interface = value;
    return HostOfInterface(value).status();
  }));
  GW_TRY(Read("GRADWELD_TIMEOUT", [&](const std::string& value) {
    std::string text = absl::StrReplaceAll(absl::AsciiStrToLower(value), {{" ", ""}, {"min", "m"}});
    if (absl::ascii_isdigit(text.back())) text += 's';
    return Expect(
        absl::ParseDuration(text, &settings.timeout) && settings.timeout > absl::Duration(), value,
        "a time such as 90s, 30m or 2h");
  }));
  GW_TRY(Read("GRADWELD_THREADS", [&](const std::string& value) {
    int& threads = settings.threads.emplace();
    return Expect(absl::SimpleAtoi(value, &threads) && threads >= 1 && threads <= kMaxThreads,
                  value, absl::StrCat("a number from 1 to ", kMaxThreads));
  }));
  GW_TRY(Read("GRADWELD_FUSION", [&](const std::string& value) {
    settings.fusion_strategy = absl::AsciiStrToLower(value);
    return ParseStrategy(settings.fusion_strategy).status();
  }));
  GW_TRY(Read("GRADWELD_TOKEN", [&](const std::string& /*value*/) {
    settings.has_token = true;
    return absl::OkStatus();
  }));
  return settings;
}

}  // namespace gradweld
