#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define GW_INTERNAL_PASTE2(a, b) a##b
#define GW_INTERNAL_PASTE(a, b) GW_INTERNAL_PASTE2(a, b)

#define GW_INTERNAL_TRY(leave, ...)         \
  do {                                      \
    absl::Status gw_status = (__VA_ARGS__); \
    if (!gw_status.ok()) leave gw_status;   \
  } while (false)

// Leaves the function, or the coroutine, with the expression's status unless that is OK.
#define GW_TRY(...) GW_INTERNAL_TRY(return, __VA_ARGS__)
#define GW_CO_TRY(...) GW_INTERNAL_TRY(co_return, __VA_ARGS__)

// Assigns a StatusOr's value to `target`, or returns its error.
#define GW_ASSIGN(target, ...)                                  \
  auto GW_INTERNAL_PASTE(gw_result_, __LINE__) = (__VA_ARGS__); \
  GW_TRY(GW_INTERNAL_PASTE(gw_result_, __LINE__).status());     \
  target = *std::move(GW_INTERNAL_PASTE(gw_result_, __LINE__))

namespace gradweld {

inline std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

template <class... Text>
absl::Status Invalid(const Text&... text) {
  return absl::InvalidArgumentError(absl::StrCat(text...));
}

// The same error, with `context` and a colon before its message.
inline absl::Status Annotate(const std::string& context, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), context + ": " + MessageOf(status));
}

}  // namespace gradweld
