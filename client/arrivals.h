#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/core/chunks.h"
#include "common/core/protocol.h"

namespace gradweld {

// How far a step has got whose caller does not wait for all of it. Thread-safe.
class Arrivals {
 public:
  Arrivals(const RouteSpec& spec, std::span<const uint8_t> active) {
    for (size_t t = 0; t < active.size(); ++t) {
      missing_.push_back(active[t] != 0 ? spec.tensors[t].count() : 0);
    }
  }

  void Decide(const Ruling& ruling) {
    const absl::MutexLock lock(&mutex_);
    ruling_ = ruling;
  }

  void Land(const std::vector<Part>& parts) {
    const absl::MutexLock lock(&mutex_);
    for (const Part& part : parts) missing_[part.tensor] -= part.count;
  }

  // The step is done, whatever its outcome.
  void Close() {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }

  std::optional<Ruling> ruling() const {
    const absl::MutexLock lock(&mutex_);
    return ruling_;
  }

  // These return false after `timeout`, and true once the step is done at the latest.
  bool AwaitRuling(absl::Duration timeout) const {
    return Await([&] { return closed_ || ruling_; }, timeout);
  }
  bool AwaitWeights(int tensor, absl::Duration timeout) const {
    return Await([&] { return closed_ || tensor >= std::ssize(missing_) || missing_[tensor] == 0; },
                 timeout);
  }

 private:
  bool Await(const auto& condition, absl::Duration timeout) const {
    const absl::MutexLock lock(&mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&condition), timeout);
  }

  mutable absl::Mutex mutex_;
  std::vector<int64_t> missing_;  // Elements of each tensor.
  std::optional<Ruling> ruling_;
  bool closed_ = false;
};

}  // namespace gradweld
