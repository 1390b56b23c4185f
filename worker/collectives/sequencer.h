#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/collective/route_cache.h"
#include "worker/collectives/fusion.h"
#include "worker/collectives/mailroom.h"
#include "worker/collectives/matcher.h"
#include "worker/collectives/scheduler.h"

namespace gradweld {

// The lead's decisions. Each operation is matched, checked, fused and scheduled, and so becomes
// Outcomes or Orders. Not thread-safe. It takes the time as an argument, and its effects wait to be
// taken. A method that returns an error wants the job ended with it.
class Sequencer {
 public:
  Sequencer(RouteCache& routes, const std::string& strategy);

  absl::Status Received(int rank, Upward message, absl::Time now);
  absl::Status Departed(int rank, absl::Time now);
  // Call when NextDeadline() has come.
  absl::Status Tick(absl::Time now);
  absl::Time NextDeadline() const { return std::min(fusion_.NextDeadline(), next_patrol_); }

  bool HasMail(int rank) const { return mail_.Has(rank); }
  Downward TakeMail(int rank);

  v1::FusionStatus Status() const;

 private:
  struct Rank {
    absl::flat_hash_map<uint64_t, Pending*> by_token;
    bool departed = false;
  };

  absl::Status Submit(int rank, Submission submission, absl::Time now);
  void Ready(Pending& operation, absl::Time now);
  void Wait(int rank, Pending& operation, absl::Time now);
  // Gives the parties so far an error. It stays until the other ranks have had it too.
  void Refuse(Pending& operation, const absl::Status& error);
  void TellRefusal(const Pending& operation, Party& party);
  // Likewise, but a send or a recv is forgotten at once.
  void GiveUp(Pending& operation, const absl::Status& error);
  void Retire(Pending& operation);
  absl::Status LossOf(const Signature& signature) const;
  void Patrol(absl::Time now);

  absl::Status Dispatch(absl::Time now);
  absl::Status Run(const Scheduler::Batch& batch);

  absl::Status Change(const v1::FusionRequest& request);

  int size() const { return static_cast<int>(ranks_.size()); }

  RouteCache& routes_;
  RouteCache inline_routes_;
  std::vector<Rank> ranks_;
  int departures_ = 0;
  int first_departed_ = 0;

  PendingById operations_;
  uint64_t last_id_ = 0;
  std::vector<Pending*> hurried_;
  absl::Time next_patrol_ = absl::InfiniteFuture();

  Mailroom mail_;
  Matcher matcher_;
  Fusion fusion_;
  Scheduler scheduler_;
  std::vector<uint64_t> tickets_;  // For each lane.
};

}  // namespace gradweld
