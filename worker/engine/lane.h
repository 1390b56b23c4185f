#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "common/core/protocol.h"
#include "worker/engine/rank_links.h"
#include "worker/engine/workbench.h"

namespace gradweld {

// One job's presence on one Stream of a worker. It hears each rank's proposals, and when all have
// made one it checks that they agree and runs the operation on its shard. Everything but the
// constructor and Spawn runs on that Stream, which is the one that its Seat names.
class Lane {
 public:
  struct Hooks {
    // Null for a Route that is not installed.
    std::function<std::shared_ptr<const LaneRoute>(RouteId)> find_route;
    // Asks for the job to be ended. The Lane keeps its Links open until then, so that no rank
    // mistakes a consequence for the cause.
    std::function<void(const absl::Status&)> fail_job;
  };

  Lane(int index, int world_size, const Streams& streams, std::unique_ptr<Workbench> bench,
       Hooks hooks);

  // Where its Links must be made. It does not move before every rank has one.
  Stream& home() const { return home_; }
  Assignments::Seat& seat() const { return bench_->seat(); }

  // Serves one rank until it leaves or the Lane is destroyed.
  void Spawn(int rank, std::unique_ptr<Link> link) {
    tasks_.Spawn(home_, Serve(rank, std::move(link)));
  }

 private:
  Task Serve(int rank, std::unique_ptr<Link> link);
  Task Open(TensorLink& link);
  Task FollowSeat();
  Task Meet(int rank);
  Task RunCollective();
  Task AnswerAlone(int rank, const Proposal& proposal);
  Task Answer(int rank, const Verdict& verdict);
  absl::StatusOr<std::shared_ptr<const LaneRoute>> FindRoute(const Proposal& proposal) const;
  absl::StatusOr<std::shared_ptr<const LaneRoute>> Agree() const;
  Verdict Accept(const LaneRoute& route) const;

  const int index_;
  const Streams& streams_;
  const std::unique_ptr<Workbench> bench_;
  Stream& home_;
  const Hooks hooks_;
  RankLinks links_;
  std::vector<Proposal> proposals_;
  int waiting_ = 0;
  uint64_t round_ = 0;
  uint32_t steps_ = 0;
  int departed_ = -1;  // The first rank to have left.

  TaskGroup tasks_;  // Last, so that it is cancelled first.
};

}  // namespace gradweld
