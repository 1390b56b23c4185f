#include "common/telemetry/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

// In the order of Severity.
constexpr std::array<std::pair<const char*, spdlog::level::level_enum>, 4> kLevels{{
    {"debug", spdlog::level::debug},
    {"info", spdlog::level::info},
    {"warning", spdlog::level::warn},
    {"error", spdlog::level::err},
}};

// Never destroyed, since threads may log while the process exits.
spdlog::logger& Logger() {
  static auto* const logger =
      new spdlog::logger("gradweld", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

}  // namespace

void Log(Severity severity, const std::string& text) {
  Logger().log(kLevels[static_cast<int>(severity)].second, spdlog::string_view_t(Printable(text)));
}

absl::Status SetLogLevel(const std::string& level) {
  for (const auto& [name, value] : kLevels) {
    if (!absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(level), name)) continue;
    Logger().set_level(value);
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("'" + Printable(level) +
                                    "' is not a log level. Use debug, info, warning or error.");
}

}  // namespace gradweld
