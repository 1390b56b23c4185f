#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/rpc/connection.h"

namespace gradweld {

// A rank's standing with the coordinator. A thread of its own answers pings and learns how the job
// ends. Thread-safe.
class Membership {
 public:
  struct Hooks {
    std::function<v1::TrainerHeartbeat()> progress;
    // Called once, with OK if every rank left.
    std::function<void(const absl::Status&)> ended;
  };

  Membership(std::unique_ptr<Connection> connection, const v1::Join& join, Hooks hooks);
  ~Membership();

  // Whether AwaitAdmission would return at once, after waiting up to `timeout` for that.
  bool Answered(absl::Duration timeout);

  // These fail with the job's own error if it ends first. Only one Seal may run at a time.
  absl::StatusOr<v1::Admission> AwaitAdmission();
  absl::StatusOr<Route> Seal(const RouteSpec& spec);

  // Asks for the job to be ended. The coordinator may know a better reason.
  void ReportFailure(const absl::Status& error);
  // Returns once the coordinator knows.
  void Leave();

  absl::Status AwaitEnd(absl::Duration timeout);

 private:
  absl::Status Listen();
  template <class Message>
  absl::StatusOr<Message> Await(std::optional<Message>& slot);

  const std::unique_ptr<Connection> connection_;
  const Hooks hooks_;

  absl::Mutex mutex_;
  std::optional<v1::Admission> admission_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Sealed> sealed_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Leave> left_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace gradweld
