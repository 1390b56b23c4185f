#include "common/collective/collective.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "common/core/text.h"

namespace gradweld {

absl::StatusOr<Collective> ParseCollective(const std::string& name) {
  const auto* row = std::ranges::find(kCollectives, name, &CollectiveRow::name);
  if (row != kCollectives.end()) return static_cast<Collective>(row - kCollectives.begin());
  return absl::InvalidArgumentError(absl::StrCat(
      "'", Printable(name), "' is not a collective. Use one of ",
      absl::StrJoin(kCollectives, ", ", [](std::string* out, auto& each) { *out += each.name; }),
      "."));
}

std::string Title(Collective collective, const std::string& name) {
  if (name.empty()) return NameOf(collective);
  return absl::StrCat(NameOf(collective), " \"", Printable(name), "\"");
}

bool Arithmetic::defined() const {
  if (scale != 1 && reduction != Reduction::kSum) return false;
  switch (KindOf(type)) {
    case DTypeTraits::kFloat:
      return reduction <= Reduction::kProduct;
    case DTypeTraits::kComplex:
      return reduction <= Reduction::kAvg;
    case DTypeTraits::kInteger:
      return scale == 1;
    case DTypeTraits::kBoolean:
      return scale == 1 && reduction != Reduction::kAvg;
    default:
      return false;
  }
}

DType Arithmetic::wide() const {
  if (type == DType::kBFloat16 || type == DType::kFloat16) return DType::kFloat32;
  const bool averages_integers =
      reduction == Reduction::kAvg && KindOf(type) == DTypeTraits::kInteger;
  return averages_integers && type != DType::kUInt64 ? DType::kInt64 : type;
}

bool Pattern::Valid(int ranks) const {
  if (!IsKnown(collective) || !IsKnown(reduction) || runs.size() > kMaxTensors) return false;
  if (std::min(root, peer) < 0 || std::max(root, peer) >= ranks) return false;
  const CollectiveRow& row = RowOf(collective);
  int64_t total = 0;
  const auto whole = [&](DType type, int64_t bytes) {
    return bytes >= 0 && bytes <= kMaxOperationBytes && bytes % SizeOf(type) == 0 &&
           (total += bytes) <= kMaxOperationBytes;
  };
  for (const Run& run : runs) {
    if (!IsKnown(run.type) || !whole(run.type, run.bytes)) return false;
    const Arithmetic arithmetic{run.type, reduction, scale};
    if (row.reduces() && (!arithmetic.defined() || ComponentOf(run.type) != run.type)) return false;
  }
  if (splits.empty()) return true;
  const int64_t parts = row.sources == row.sinks ? int64_t{ranks} * ranks : ranks;
  return !row.in_place() && runs.size() == 1 && std::ssize(splits) == parts &&
         std::ranges::all_of(splits, [&](int64_t bytes) { return whole(runs[0].type, bytes); });
}

int64_t Pattern::PartBytes(int source, int sink, int ranks) const {
  if (splits.empty()) {
    return std::accumulate(runs.begin(), runs.end(), int64_t{0},
                           [](int64_t sum, const Run& run) { return sum + run.bytes; });
  }
  const CollectiveRow& row = RowOf(collective);
  if (row.sources == row.sinks) return splits[source * ranks + sink];
  return splits[row.sources == Side::kEach ? source : sink];
}

int64_t Pattern::Bytes(int ranks) const {
  if (splits.empty()) return PartBytes(0, 0, ranks) * (RowOf(collective).in_place() ? 1 : ranks);
  int64_t most = 0;
  for (int rank = 0; rank < std::ssize(splits) / ranks; ++rank) {
    int64_t given = 0;
    int64_t taken = 0;
    for (int other = 0; other < ranks; ++other) {
      given += PartBytes(rank, other, ranks);
      taken += PartBytes(other, rank, ranks);
    }
    most = std::max({most, RowOf(collective).sinks == Side::kEach ? given : 0,
                     RowOf(collective).sources == Side::kEach ? taken : 0});
  }
  return most;
}

}  // namespace gradweld
