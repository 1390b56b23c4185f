#pragma once

#include <array>
#include <bitset>
#include <span>

#include "common/rpc/messages.h"
#include "worker/collectives/pending.h"

namespace gradweld {

const char* NameOf(SealReason reason);

// The figures of gradweld.v1.FusionCounters, for each collective and in total. What concerns
// several collectives at once counts once for each, and once in the total.
class FusionStatistics {
 public:
  using Collectives = std::bitset<kCollectives.size()>;
  enum Counter : uint8_t {
    kOperationsSubmitted,
    kBytesSubmitted,
    kOperationsFused,
    kBytesFused,
    kSkippedLarge,
    kSkippedSmall,
    kFlushes,
    kRouteCacheHits,
    kRouteCacheMisses,
    kGroups,  // The first of one for each SealReason.
  };

  static Collectives Of(std::span<Pending* const> operations);

  void Add(Counter counter, Collective collective, int64_t amount = 1);
  void Add(Counter counter, Collectives collectives);
  void AddGroup(std::span<Pending* const> operations, SealReason reason);

  void Report(v1::FusionStatus& status) const;

 private:
  static constexpr int kReasons = static_cast<int>(SealReason::kImmediate) + 1;
  using Counters = std::array<int64_t, kGroups + kReasons>;

  static v1::FusionCounters ToProto(const Counters& counters);

  Counters total_{};
  std::array<Counters, kCollectives.size()> each_{};
};

}  // namespace gradweld
