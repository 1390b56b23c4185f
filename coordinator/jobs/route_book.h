#pragma once

#include <map>
#include <set>
#include <vector>

#include "coordinator/jobs/outbox.h"
#include "coordinator/jobs/worker_pool.h"

namespace gradweld {

// What a job's decisions act on. The Cluster owns it.
struct ClusterState {
  WorkerPool workers;
  Outbox outbox;
  v1::ClusterCounters counters;
};

// The Routes of one job's optimizer. The first rank to ask for a spec causes it to be sealed, and
// every rank gets that Route once all workers have installed it.
class RouteBook {
 public:
  RouteBook(JobId job, std::vector<Assignment> assignments, ClusterState& cluster)
      : job_(job), assignments_(std::move(assignments)), cluster_(cluster) {}
  // Gives the reserved memory back.
  ~RouteBook();

  // Answers `peer` with Sealed, now or later. Returns an error, which must end the job, only if
  // the ranks disagree on the parameters.
  absl::Status Seal(PeerId peer, int rank, const v1::RouteSpec& request);
  void Installed(PeerId worker, RouteId route, const absl::Status& outcome);

  const std::vector<Assignment>& assignments() const { return assignments_; }
  int64_t parameters() const;
  int64_t state_bytes() const;

 private:
  struct Entry {
    Route route;
    int first_rank = 0;
    std::vector<int64_t> added_bytes;  // For each assignment.
    std::set<PeerId> installing;
    std::set<PeerId> holders;
  };

  absl::Status CheckExtendsParameters(int rank, const RouteSpec& spec) const;
  absl::StatusOr<Entry*> Create(int rank, RouteSpec spec);
  void Install(Entry& entry);
  void Reserve(const Entry& entry, int sign);
  void Answer(PeerId peer, const Entry& entry);
  void Refuse(PeerId peer, const absl::Status& error);
  void Drop(RouteId route);

  const JobId job_;
  const std::vector<Assignment> assignments_;
  ClusterState& cluster_;
  std::map<RouteId, Entry> entries_;
  std::map<RouteSpec, RouteId> by_spec_;
  RouteId last_id_ = 0;
  RouteId parameters_ = 0;  // The longest of the optimizer's Routes.
};

}  // namespace gradweld
