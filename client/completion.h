#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "absl/synchronization/notification.h"
#include "common/device/stream.h"

namespace gradweld {

// What every kind of operation shares with its Handle. Thread-safe.
class Completion {
 public:
  virtual ~Completion() = default;

  // Says that a caller waits for it. With `helping`, that caller is about to run its Stream.
  virtual void Urge(bool /*helping*/) {}
  // Says that a caller has asked in vain whether it is done.
  virtual void Polled() {}

  void Finish(absl::Status outcome) {
    outcome_ = std::move(outcome);
    std::unique_lock lock(mutex_);
    done_.Notify();
    const std::vector<std::function<void()>> callbacks = std::move(callbacks_);
    lock.unlock();
    for (const auto& callback : callbacks) callback();
  }

  void OnDone(std::function<void()> callback) {
    std::unique_lock lock(mutex_);
    if (!done()) return callbacks_.push_back(std::move(callback));
    lock.unlock();
    callback();
  }

  bool done() const { return done_.HasBeenNotified(); }
  bool WaitFor(absl::Duration timeout) const {
    return done() || done_.WaitForNotificationWithTimeout(timeout);
  }
  // Only once it is done.
  const absl::Status& outcome() const { return outcome_; }

  Stream* stream = nullptr;  // Where it starts and ends.

 private:
  absl::Status outcome_;
  absl::Notification done_;
  std::mutex mutex_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace gradweld
