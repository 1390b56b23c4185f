#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "common/core/status.h"

namespace gradweld {

// A secret, and where it came from, for error messages.
struct Token {
  std::string secret;
  std::string origin;
};

// Twice `bytes` hexadecimal digits from the system's secure source.
std::string RandomHex(int bytes);

Token RandomToken();

// Takes a time that does not depend on where the two differ.
bool SecretsMatch(std::string_view a, std::string_view b);

enum class IfMissing : uint8_t { kFail, kCreate };

// The token in `file` if that is not empty, else GRADWELD_TOKEN, else the one in the user's config
// folder. Only that last one is ever created. White space around a token is not part of it.
absl::StatusOr<Token> FindToken(const std::filesystem::path& file, IfMissing if_missing);

}  // namespace gradweld
