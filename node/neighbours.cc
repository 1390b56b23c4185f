#include "node/neighbours.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace gradweld {

std::string Whereabouts::ToString() const { return absl::StrJoin(affinity, ",") + " " + host; }

Whereabouts Whereabouts::Parse(const std::string& text) {
  const std::pair<std::string, std::string> fields = absl::StrSplit(text, absl::MaxSplits(' ', 1));
  Whereabouts result{.host = fields.second};
  for (const absl::string_view number : absl::StrSplit(fields.first, ',')) {
    if (int cpu = 0; absl::SimpleAtoi(number, &cpu)) result.affinity.push_back(cpu);
  }
  return result;
}

HostShare ShareOf(const std::vector<Whereabouts>& ranks, int rank, std::optional<double> quota) {
  const Whereabouts& own = ranks[rank];
  int local = 0;
  int rivals = 0;
  int earlier_rivals = 0;
  for (const Whereabouts& other : ranks) {
    if (&other == &own) earlier_rivals = rivals;
    if (other.host != own.host) continue;
    ++local;
    rivals += std::ranges::find_first_of(other.affinity, own.affinity) != other.affinity.end();
  }
  const int own_part = static_cast<int>(own.affinity.size()) / std::max(rivals, 1);
  double cores = static_cast<double>(own.affinity.size()) / std::max(rivals, 1);
  if (quota) cores = std::min(cores, *quota / local);
  const auto first = own.affinity.begin() + earlier_rivals * own_part;
  return {.local_ranks = local,
          .threads = std::max(1, static_cast<int>(cores)),
          .oversubscribed = cores < 1,
          .homes = {first, first + (local > 1 ? own_part : 0)}};
}

}  // namespace gradweld
