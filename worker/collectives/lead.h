#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "common/transport/link.h"
#include "worker/collectives/sequencer.h"
#include "worker/engine/counters.h"

namespace gradweld {

// Puts a job's Sequencer behind the ranks' control Links and a clock. Its Tasks share one Stream.
class Lead {
 public:
  Lead(RouteCache& routes, const std::string& strategy, Counters& counters,
       std::function<void(const absl::Status&)> fail_job)
      : counters_(counters), fail_job_(std::move(fail_job)), sequencer_(routes, strategy) {}

  // These run until they are cancelled.
  Task Serve(int rank, std::unique_ptr<Link> link);
  Task KeepTime(Stream& stream);

  // Thread-safe.
  v1::FusionStatus Status() const;

 private:
  Task Hear(int rank, Link& link);
  Task Tell(int rank, Link& link);
  // Calls `decide(now)`, unless the job has failed.
  template <class Decide>
  void Consult(Decide decide);

  Counters& counters_;
  const std::function<void(const absl::Status&)> fail_job_;
  bool failed_ = false;
  absl::Time deadline_ = absl::InfiniteFuture();
  mutable std::mutex mutex_;  // Held to change the Sequencer, and by Status.
  Sequencer sequencer_;
};

}  // namespace gradweld
