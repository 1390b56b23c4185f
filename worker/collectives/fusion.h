#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "common/rpc/fusion_policy.h"
#include "worker/collectives/fusion_statistics.h"

namespace gradweld {

// Packs ready operations into groups by a job's policy, and decides when each may go. Not
// thread-safe.
class Fusion {
 public:
  explicit Fusion(const std::string& strategy) { Apply(DefaultFusionPolicy(strategy)); }

  // Applies the fields that are set. If that changes anything, it flushes first.
  absl::Status Configure(const v1::FusionPolicy& changes);

  void Add(Pending* operation, absl::Time now);
  // Lets the operation go now, with its group, since a rank waits for it or has flushed it.
  void Hurry(const Pending& operation, SealReason reason);
  // Lets go every group that holds the collective, or all.
  void Flush(std::optional<Collective> collective);
  // Seals groups that hold something more urgent than a transfer that is about to start.
  void Overtake(int32_t priority);
  void SealExpired(absl::Time now);
  absl::Time NextDeadline() const;

  // Tells of a transfer that has finished.
  void Measured(int64_t bytes, int64_t operations, absl::Duration time);

  // The operations that have been let go since the last call.
  std::vector<Pending*> TakeReleased() { return std::exchange(released_, {}); }

  bool enabled() const { return policy_.enabled(); }
  bool fuses() const { return strategy_ != Strategy::kNone; }
  FusionStatistics& statistics() { return statistics_; }
  v1::FusionStatus Status() const;

 private:
  using Buffer = FusionBuffer<Pending*>;
  struct Open {
    Buffer buffer;
    int32_t priority = 0;  // The most urgent in it.
  };

  void Apply(v1::FusionPolicy policy);
  void SetLimits();
  Open& OpenFor(Collective collective);
  void Sealed(Buffer::Group group);
  void Release(const std::vector<Pending*>& operations);
  FusionStatistics::Collectives LetGo(std::optional<Collective> collective);

  v1::FusionPolicy policy_;
  Strategy strategy_ = Strategy::kSize;
  FusionLimits tuned_;   // All three, whatever the strategy.
  FusionLimits limits_;  // Those that the strategy applies.
  // Moving averages over the transfers.
  double transfer_bytes_ = 0;
  double transfer_operations_ = 0;
  double transfer_seconds_ = 0;

  std::array<Open, kCollectives.size()> open_;
  std::map<uint64_t, std::vector<Pending*>> held_;  // Sealed groups, while overlap is off.
  uint64_t last_group_ = 0;
  std::vector<Pending*> released_;
  FusionStatistics statistics_;
};

}  // namespace gradweld
