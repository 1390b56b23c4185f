#include "worker/collectives/signatures.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"

namespace gradweld {
namespace {

constexpr const char* kSameTensors = "Every rank must pass the same shape and dtype";

absl::Status Differ(const Party& a, const std::string& of_a, const Party& b,
                    const std::string& of_b, const char* rule) {
  return Invalid("rank ", a.rank, " ", of_a, " but rank ", b.rank, " ", of_b, ". ", rule, ".");
}

const Signature& SignatureOf(const Party& party) { return party.submission.signature; }

std::string ReductionOf(const Signature& signature) {
  const std::string name = NameOf(signature.reduction);
  return signature.scale == 1 ? name : absl::StrFormat("%s times %.17g", name, signature.scale);
}

absl::Status CompareArguments(const Party& a, const Party& b) {
  const Signature& x = SignatureOf(a);
  const Signature& y = SignatureOf(b);
  const auto differ = [&](const char* what, const auto& of_a, const auto& of_b, const char* rule) {
    return Differ(a, absl::StrCat(what, of_a), b, absl::StrCat(what, of_b), rule);
  };
  if (x.collective != y.collective) {
    return differ("called ", NameOf(x.collective), NameOf(y.collective),
                  "Every rank must call the same collective");
  }
  if (x.reduction != y.reduction || x.scale != y.scale) {
    return differ("asked for ", ReductionOf(x), ReductionOf(y),
                  "Every rank must pass the same reduction");
  }
  if (x.root == y.root) return absl::OkStatus();
  return differ("gave root ", x.root, y.root, "Every rank must pass the same root");
}

// Between one source and one sink, a flat tensor stands for any shape of its size.
bool Fits(const TensorSpec& a, const TensorSpec& b) {
  const bool flat = a.shape.size() <= 1 || b.shape.size() <= 1;
  return a.dtype == b.dtype && (flat ? a.count() == b.count() : a.shape == b.shape);
}

absl::Status CompareTensors(const Party& a, const Party& b) {
  const std::vector<TensorSpec>& x = SignatureOf(a).tensors;
  const std::vector<TensorSpec>& y = SignatureOf(b).tensors;
  const CollectiveRow& row = RowOf(SignatureOf(a).collective);
  const auto same = [&](const TensorSpec& of_a, const TensorSpec& of_b) {
    return row.pairwise() ? Fits(of_a, of_b) : of_a == of_b;
  };
  if (std::ranges::equal(x, y, same)) return absl::OkStatus();
  const bool expects = row.sinks == Side::kEach && row.sources != Side::kEach;
  const std::string verb_a = expects ? "expected " : "sent ";
  const std::string verb_b = row.pairwise() ? "expected " : verb_a;
  if (x.size() != y.size()) {
    const auto count = [](size_t n) { return absl::StrCat(n, n == 1 ? " tensor" : " tensors"); };
    return Differ(a, verb_a + count(x.size()), b, verb_b + count(y.size()),
                  "Every rank must pass the same tensors");
  }
  const auto [i, j] = std::ranges::mismatch(x, y, same);
  const std::string place = x.size() == 1 ? "" : absl::StrCat(" as tensor ", i - x.begin());
  return Differ(a, verb_a + Describe(*i) + place, b, verb_b + Describe(*j), kSameTensors);
}

// A rank's part for, or from, `other`.
TensorSpec PartOf(const Signature& signature, const std::vector<TensorSpec>& parts, int other,
                  int ranks) {
  if (!parts.empty()) return parts[other];
  TensorSpec own = signature.tensors[0];
  if (signature.collective == Collective::kAllToAll) own.shape = {own.count() / ranks};
  return own;
}

// Where parts differ in size, what each source sends must be what its sink expects.
absl::Status MatchParts(std::span<const Party> parties, Pattern& pattern) {
  const int ranks = static_cast<int>(parties.size());
  const CollectiveRow& row = RowOf(pattern.collective);
  for (const Party& party : parties) {
    const std::vector<TensorSpec>& own = SignatureOf(party).tensors;
    if (own.size() != 1 ||
        (row.reduces() && own[0].dtype != SignatureOf(parties[0]).tensors[0].dtype))
      return CompareTensors(parties[0], party);
  }
  pattern.splits.resize(row.sources == row.sinks ? ranks * ranks : ranks);
  for (const Party& source : parties) {
    for (const Party& sink : parties) {
      if (row.sources == Side::kRoot && source.rank != pattern.root) continue;
      if (row.sinks == Side::kRoot && sink.rank != pattern.root) continue;
      const Signature& from = SignatureOf(source);
      const Signature& to = SignatureOf(sink);
      const TensorSpec sent = PartOf(from, from.sends, sink.rank, ranks);
      const TensorSpec expected = PartOf(to, to.receives, source.rank, ranks);
      if (!Fits(sent, expected)) {
        return Differ(source, absl::StrCat("sent ", Describe(sent), " to rank ", sink.rank), sink,
                      "expected " + Describe(expected),
                      "Both ends of a part must pass the same shape and dtype");
      }
      const int index = row.sources == Side::kEach ? source.rank : sink.rank;
      pattern.splits[row.sources == row.sinks ? index * ranks + sink.rank : index] = sent.bytes();
    }
  }
  pattern.runs[0].bytes = 0;
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRoot(const Signature& signature, int rank, int ranks) {
  const CollectiveRow& row = RowOf(signature.collective);
  const bool any = signature.collective == Collective::kRecv && signature.root == kAnyRank;
  if (!any && (signature.root < 0 || signature.root >= ranks)) {
    return Invalid("there is no rank ", signature.root, ": the ranks are 0 to ", ranks - 1);
  }
  if (row.pairwise() && (signature.root == rank || ranks == 1)) {
    return Invalid("a rank cannot send to itself");
  }
  return absl::OkStatus();
}

absl::Status CheckSignature(const Signature& signature, int ranks) {
  const CollectiveRow& row = RowOf(signature.collective);
  if (!IsKnown(signature.reduction) || !std::isfinite(signature.scale)) {
    return Invalid("the reduction is unknown, or its factor is not finite");
  }
  double bytes = 0;
  for (const auto* tensors : {&signature.tensors, &signature.sends, &signature.receives}) {
    const bool parts = tensors != &signature.tensors;
    if (parts && !tensors->empty() &&
        (std::ssize(*tensors) != ranks || row.in_place() || signature.tensors.size() != 1)) {
      return Invalid("parts of different sizes need one tensor for each rank");
    }
    for (const TensorSpec& tensor : *tensors) {
      if (!tensor.Valid()) return Invalid("a tensor has an invalid dtype or shape");
      if (row.reduces() &&
          !Arithmetic{tensor.dtype, signature.reduction, signature.scale}.defined()) {
        return Invalid(ReductionOf(signature), " is not defined for ", NameOf(tensor.dtype));
      }
      bytes += static_cast<double>(tensor.bytes());
    }
  }
  if (bytes <= kMaxOperationBytes && signature.tensors.size() <= kMaxTensors) {
    return absl::OkStatus();
  }
  return Invalid("it is over the limit of ", kMaxTensors, " tensors or 16 TiB");
}

absl::StatusOr<Pattern> Agree(std::span<const Party> parties, int ranks) {
  const Signature& first = SignatureOf(parties[0]);
  const CollectiveRow& row = RowOf(first.collective);
  Pattern pattern{first.collective, first.reduction, first.scale, first.root};
  if (row.pairwise()) {
    pattern.peer = std::exchange(pattern.root, parties[0].rank);
  } else {
    for (const Party& party : parties.subspan(1)) GW_TRY(CompareArguments(parties[0], party));
  }
  for (const TensorSpec& tensor : first.tensors) {
    const DType type = row.reduces() ? ComponentOf(tensor.dtype) : DType::kUInt8;
    if (pattern.runs.empty() || pattern.runs.back().type != type) pattern.runs.push_back({type});
    pattern.runs.back().bytes += tensor.bytes();
  }
  const auto even = [](const Party& party) {
    return SignatureOf(party).sends.empty() && SignatureOf(party).receives.empty();
  };
  if (const auto uneven = std::ranges::find_if_not(parties, even); uneven != parties.end()) {
    if (first.tensors.size() != 1) GW_TRY(CompareTensors(parties[0], *uneven));
    GW_TRY(MatchParts(parties, pattern));
  } else {
    for (const Party& party : parties.subspan(1)) GW_TRY(CompareTensors(parties[0], party));
    if (row.sources == row.sinks && !row.in_place()) {
      for (Pattern::Run& run : pattern.runs) run.bytes /= ranks;
    }
  }
  pattern.as_stored = !first.memory_order.empty() && std::ranges::all_of(parties, [&](auto& party) {
    return SignatureOf(party).memory_order == first.memory_order && !party.submission.attached &&
           SignatureOf(party).tensors == first.tensors;
  });
  if (!pattern.Valid(ranks)) return Invalid("it is over the limit of 16 TiB");
  return pattern;
}

}  // namespace gradweld
