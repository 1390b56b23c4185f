#pragma once

// What gradweld's gRPC clients and servers agree on.

#include <string>

#include "common/access/token.h"

namespace gradweld {

inline constexpr int kMaxRpcBytes = 256 << 20;
inline constexpr const char* kAuthorizationKey = "authorization";

inline std::string AuthorizationOf(const Token& token) { return "Bearer " + token.secret; }

// Readies gRPC for the life of the process, and sends its log to ours at debug level: every
// failure that it prints is also returned, and reported with its cause.
void InitializeRpc();

}  // namespace gradweld
