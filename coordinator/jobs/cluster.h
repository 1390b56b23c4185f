#pragma once

#include <functional>
#include <map>
#include <string>

#include "common/telemetry/log.h"
#include "coordinator/jobs/job.h"

namespace gradweld {

// The coordinator's decisions: who is connected, who is alive, and which job each belongs to.
// Not thread-safe. It takes the time as an argument, and its effects wait in the Outbox.
class Cluster {
 public:
  // A quiet one logs only at debug level, for trainers that will raise its errors themselves.
  explicit Cluster(bool quiet = true) : quiet_(quiet) {}

  PeerId Connected(absl::Time now);
  void Received(PeerId peer, const v1::Report& report, absl::Time now);
  void Disconnected(PeerId peer);

  // Call every kPingInterval.
  void Tick(absl::Time now);

  // Asks everyone for a heartbeat, and returns the ping's number.
  uint64_t Ping();
  bool WorkersAnswered(uint64_t ping) const;

  // Ends every job and every stream.
  void Shutdown();

  v1::ClusterStatus Status() const;
  Outbox::Letters TakeLetters() { return state_.outbox.Take(); }

 private:
  struct Peer {
    absl::Time heard;
    JobId job = 0;  // Not 0 for a trainer.
    int rank = 0;
  };

  absl::Status Enroll(PeerId peer, const v1::WorkerInfo& info);
  absl::Status Join(PeerId peer, const v1::Join& join, absl::Time now);
  void FromWorker(PeerId peer, const v1::Report& report);
  // Ends the job if `outcome` is an error or all of its ranks have left.
  void Settle(JobId id, const absl::Status& outcome);
  void Lose(PeerId peer, const std::string& how, Severity severity = Severity::kWarning);
  void EndJobsOf(PeerId worker, const std::string& how, Severity severity);
  void Dismiss(PeerId peer, const absl::Status& reason);

  void Note(Severity severity, const std::string& text) const {
    Log(quiet_ ? Severity::kDebug : severity, text);
  }

  const bool quiet_;
  ClusterState state_;
  std::map<PeerId, Peer> peers_;
  std::map<JobId, Job> jobs_;
  std::map<std::string, JobId> job_by_name_;
  PeerId last_peer_ = 0;
  JobId last_job_ = 0;
  uint64_t last_ping_ = 0;
  absl::Time last_tick_ = absl::InfiniteFuture();
};

}  // namespace gradweld
