#include "common/access/token.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <pwd.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace gradweld {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxTokenBytes = 1024;

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path DefaultTokenFile() {
  fs::path config = Environment("XDG_CONFIG_HOME");
  if (config.empty()) {
    fs::path home = Environment("HOME");
    if (const passwd* user = home.empty() ? getpwuid(getuid()) : nullptr) home = user->pw_dir;
    config = home / ".config";
  }
  return config / "gradweld" / "token";
}

absl::StatusOr<Token> Validate(const std::string& text, const std::string& origin) {
  const std::string secret(absl::StripAsciiWhitespace(text));
  if (secret.empty() || secret.size() > kMaxTokenBytes ||
      !std::ranges::all_of(secret, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the token in ", origin, " must be one word of 1 to ", kMaxTokenBytes,
                     " printable ASCII characters, with no byte-order mark"));
  }
  return Token{secret, origin};
}

absl::StatusOr<Token> Read(const fs::path& file) {
  std::ifstream in(file);
  if (!in) {
    return absl::UnauthenticatedError(absl::StrCat(
        "cannot read a token from ", file.string(), ": ", std::strerror(errno),
        ". Set GRADWELD_TOKEN to the cluster's token, or start the cluster from this account."));
  }
  std::string text(4 * kMaxTokenBytes, '\0');
  text.resize(in.read(text.data(), std::ssize(text)).gcount());
  return Validate(text, file.string());
}

// Daemons that start together race to create the file. link() lets one win, with a whole token.
absl::Status Create(const fs::path& file) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  std::string draft = file.string() + ".XXXXXX";
  const int descriptor = mkostemp(draft.data(), O_CLOEXEC);  // Mode 0600.
  const std::string failure = "cannot create the token file " + file.string();
  if (descriptor < 0) return absl::ErrnoToStatus(errno, failure);
  const absl::Cleanup remove = [&] {
    close(descriptor);
    unlink(draft.c_str());
  };
  const std::string line = RandomToken().secret + "\n";
  if (write(descriptor, line.data(), line.size()) != std::ssize(line) || fsync(descriptor) != 0 ||
      (link(draft.c_str(), file.c_str()) != 0 && errno != EEXIST)) {
    return absl::ErrnoToStatus(errno, failure);
  }
  return absl::OkStatus();
}

}  // namespace

std::string RandomHex(int bytes) {
  std::string random(bytes, '\0');
  if (getentropy(random.data(), random.size()) != 0) std::abort();
  return absl::BytesToHexString(random);
}

Token RandomToken() { return {RandomHex(32), "this job"}; }

bool SecretsMatch(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

absl::StatusOr<Token> FindToken(const fs::path& file, IfMissing if_missing) {
  if (!file.empty()) return Read(file);
  if (const std::string text = Environment("GRADWELD_TOKEN"); !text.empty()) {
    return Validate(text, "GRADWELD_TOKEN");
  }
  const fs::path standard = DefaultTokenFile();
  std::error_code ignored;
  if (if_missing == IfMissing::kCreate && !fs::exists(standard, ignored)) GW_TRY(Create(standard));
  return Read(standard);
}

}  // namespace gradweld
