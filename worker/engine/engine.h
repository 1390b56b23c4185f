#pragma once

#include <functional>
#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "common/rpc/messages.h"
#include "worker/engine/hosted_job.h"

namespace gradweld {

// A worker's jobs, on its Streams. Thread-safe.
class Engine final : public LinkHost {
 public:
  // Called from a Stream when a job cannot go on.
  using FailJob = std::function<void(JobId, const absl::Status&)>;

  Engine(const Streams& streams, DeviceId device, Assignments& table, FailJob fail_job)
      : streams_(streams), device_(device), table_(table), fail_job_(std::move(fail_job)) {}

  absl::Status Open(const v1::OpenJob& open);
  absl::Status Install(const v1::InstallRoute& install);
  void Drop(const v1::DropRoute& drop);
  void Close(JobId job);
  void CloseAll();

  absl::Status Accept(const LinkRequest& request, const MakeLink& make) override;

  absl::StatusOr<std::vector<LentState>> Lend(JobId job, RouteId route) const;

  v1::WorkerStats Stats() const;

 private:
  std::shared_ptr<HostedJob> Find(JobId job) const;
  void Trim();

  const Streams& streams_;
  const DeviceId device_;
  Assignments& table_;
  const FailJob fail_job_;
  Counters counters_;

  mutable absl::Mutex mutex_;
  std::map<JobId, std::shared_ptr<HostedJob>> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradweld
