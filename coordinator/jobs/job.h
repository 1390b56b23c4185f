#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "coordinator/jobs/route_book.h"

namespace gradweld {

// One job's ranks: it gathers them, opens the job on the workers, and watches for a rank that keeps
// the others waiting. A method that returns an error wants the job ended with it.
class Job {
 public:
  Job(JobId id, std::string key, const v1::Join& first, ClusterState& cluster, absl::Time now);

  // Whether the rank may join. A refusal leaves the job as it is.
  absl::Status CheckVacancy(const v1::Join& join) const;
  absl::Status Add(PeerId peer, const v1::Join& join, absl::Time now);

  absl::Status FromTrainer(int rank, const v1::Report& report);
  absl::Status FromWorker(PeerId worker, const v1::Ack& ack);
  absl::Status Tick(absl::Time now);

  // Tells the ranks and the workers that the job is over.
  void End(const absl::Status& outcome);

  const std::string& name() const { return name_; }
  bool HasLeft(int rank) const { return ranks_.at(rank).left; }
  bool AllLeft() const { return left_ == world_size_; }
  bool Uses(PeerId worker) const;
  v1::JobStatus Status() const;

 private:
  struct Rank {
    PeerId peer = 0;
    v1::Join join;
    v1::TrainerHeartbeat progress;
    bool left = false;
  };

  absl::Status Open(absl::Time now);
  v1::Topology Survey() const;
  void Admit();
  absl::Status WatchForLaggards(absl::Time now);

  const JobId id_;
  const std::string key_;
  const std::string name_;
  const int world_size_;
  const v1::DeviceKind device_kind_;
  const bool offload_;
  const absl::Duration timeout_;
  ClusterState& cluster_;

  std::map<int, Rank> ranks_;
  int left_ = 0;
  std::string strategy_;  // Of fusion, and the last rank to have asked for it.
  int strategy_rank_ = 0;
  std::optional<RouteBook> routes_;  // Once workers are chosen.
  std::set<PeerId> opening_;

  // What the foremost ranks wait at, and since when.
  uint64_t awaited_ = 0;
  absl::Time waiting_since_;
  absl::Duration next_warning_;
};

}  // namespace gradweld
