#pragma once

#include <cstdint>
#include <string>

#include "common/core/status.h"

namespace gradweld {

enum class Severity : uint8_t { kDebug, kInfo, kWarning, kError };

// Writes one line to standard error. Control characters in `text` are escaped.
void Log(Severity severity, const std::string& text);

// Takes "debug", "info" (the default), "warning" or "error", in any letter case.
absl::Status SetLogLevel(const std::string& level);

}  // namespace gradweld
