#include "common/core/text.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace gradweld {

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto amount = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; amount >= 1024; ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %ciB", amount, *unit);
}

std::string FormatExactBytes(int64_t bytes) {
  return absl::StrCat(bytes, " bytes (", FormatBytes(bytes), ")");
}

std::string FormatRanks(const std::vector<int>& ranks) {
  const auto shown = std::min<int64_t>(std::ssize(ranks), 16);
  std::string text = absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                                  absl::StrJoin(ranks.begin(), ranks.begin() + shown, ", "));
  if (shown < std::ssize(ranks)) absl::StrAppend(&text, " and ", ranks.size() - shown, " more");
  return text;
}

std::string Printable(const std::string& text) {
  std::string result;
  for (const char c : text) {
    if (absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&result, "\\x%02x", c);
    } else {
      result += c;
    }
  }
  return result;
}

}  // namespace gradweld
