#pragma once

// What the collectives are: one table, from which every Route and every check is made.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/collective/arithmetic.h"
#include "common/core/route.h"
#include "common/core/status.h"

namespace gradweld {

// The numbers are those of gradweld.v1.Collective.
enum class Collective : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kReduce,
  kScatter,
  kGather,
  kAllToAll,
  kBarrier,
  kSend,
  kRecv,
};

// Who gives, or who takes.
enum class Side : uint8_t {
  kNobody,
  kAll,   // As sources, reduced into one. As sinks, each with a copy.
  kEach,  // One after the other, each with a part of the other side's tensor.
  kRoot,
  kPeer,
};

struct CollectiveRow {
  const char* name;
  Side sources;
  Side sinks;

  constexpr bool reduces() const { return sources == Side::kAll; }
  constexpr bool pairwise() const { return sinks == Side::kPeer; }
  constexpr bool rooted() const { return sources == Side::kRoot || sinks == Side::kRoot; }
  // Whether the results replace the inputs.
  constexpr bool in_place() const { return sources != Side::kEach && sinks != Side::kEach; }

  // Whether a rank's inputs are read, and whether anything of it is written. A sender is the root.
  constexpr bool Gives(bool root) const { return sources != Side::kRoot || root; }
  constexpr bool Takes(bool root) const {
    return in_place() && sources == Side::kRoot ? !root : sinks != Side::kRoot || root;
  }
};

inline constexpr std::array<CollectiveRow, 11> kCollectives{{
    {"all_reduce", Side::kAll, Side::kAll},
    {"all_gather", Side::kEach, Side::kAll},
    {"reduce_scatter", Side::kAll, Side::kEach},
    {"broadcast", Side::kRoot, Side::kAll},
    {"reduce", Side::kAll, Side::kRoot},
    {"scatter", Side::kRoot, Side::kEach},
    {"gather", Side::kEach, Side::kRoot},
    {"all_to_all", Side::kEach, Side::kEach},
    {"barrier", Side::kNobody, Side::kNobody},
    {"send", Side::kRoot, Side::kPeer},
    {"recv", Side::kRoot, Side::kPeer},
}};
inline constexpr std::array<const char*, 8> kReductions{"sum",     "avg",  "min", "max",
                                                        "product", "band", "bor", "bxor"};

constexpr const CollectiveRow& RowOf(Collective collective) {
  return kCollectives[static_cast<size_t>(collective)];
}
constexpr const char* NameOf(Collective collective) { return RowOf(collective).name; }
constexpr const char* NameOf(Reduction reduction) {
  return kReductions[static_cast<size_t>(reduction)];
}
constexpr bool IsKnown(Collective collective) { return collective <= Collective::kRecv; }
constexpr bool IsKnown(Reduction reduction) { return reduction <= Reduction::kXor; }

absl::StatusOr<Collective> ParseCollective(const std::string& name);

// How errors refer to an operation, for example: all_reduce "layer3.weight".
std::string Title(Collective collective, const std::string& name);

// A recv from this rank takes the first send that comes.
inline constexpr int kAnyRank = -1;

// What one rank says of its side of an operation.
struct Signature {
  Collective collective = Collective::kBarrier;
  Reduction reduction = Reduction::kSum;
  double scale = 1;
  int32_t root = 0;  // For send and recv, the other rank.
  int32_t tag = 0;
  // What this rank gives to a gather, gets from a scatter, or else passes.
  std::vector<TensorSpec> tensors;
  // Its part for each rank, and from each. Empty where all parts are alike.
  std::vector<TensorSpec> sends;
  std::vector<TensorSpec> receives;
  // The strides of tensors that have no gaps but are not all contiguous. Otherwise empty.
  std::vector<int64_t> memory_order;

  void Fields(auto& archive) {
    archive(collective, reduction, scale, root, tag, tensors, sends, receives, memory_order);
  }
};

// An agreed operation, reduced to what decides where its bytes go. A rank's inputs count as one run
// of bytes, and so do its outputs.
struct Pattern {
  struct Run {
    DType type = DType::kUInt8;
    int64_t bytes = 0;
    void Fields(auto& archive) { archive(type, bytes); }
  };

  Collective collective = Collective::kBarrier;
  Reduction reduction = Reduction::kSum;
  double scale = 1;
  int32_t root = 0;
  int32_t peer = 0;
  std::vector<Run> runs;  // One part: what goes from one source to one sink.
  // Where parts differ, their bytes: one for each rank, or for all_to_all one for each source and
  // sink. There is then one run, which gives only the type.
  std::vector<int64_t> splits;
  bool as_stored = false;  // The ranks have one memory order, and move their bytes as they lie.

  bool Valid(int ranks) const;
  int64_t PartBytes(int source, int sink, int ranks) const;
  // The most that any rank has as its inputs or as its outputs.
  int64_t Bytes(int ranks) const;

  void Fields(auto& archive) {
    archive(collective, reduction, scale, root, peer, runs, splits, as_stored);
  }
};

}  // namespace gradweld
