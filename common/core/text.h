#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace gradweld {

// For example "1.5 GiB".
std::string FormatBytes(int64_t bytes);

// For example "1610612736 bytes (1.5 GiB)".
std::string FormatExactBytes(int64_t bytes);

// For example "rank 2" or "ranks 0, 3". A long list is cut short.
std::string FormatRanks(const std::vector<int>& ranks);

// Text from a peer, safe for a log or a terminal: control characters become escapes.
std::string Printable(const std::string& text);

// For example "lr is 0.1 on rank 0 but 0.2 on rank 1".
template <class A, class B>
std::string BothSides(const std::string& what, int rank_a, const A& a, int rank_b, const B& b) {
  return absl::StrCat(what, " is ", a, " on rank ", rank_a, " but ", b, " on rank ", rank_b);
}

}  // namespace gradweld
