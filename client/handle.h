#pragma once

#include <memory>

#include "absl/time/time.h"
#include "client/operation.h"

namespace gradweld {

// The result of an operation. The operation's tensors must stay valid until it is done, whatever
// its outcome; from then on nothing touches them. On a GPU, done means queued on the CUDA stream.
// A Handle that is not yet done must not outlive its Client.
class Handle {
 public:
  explicit Handle(std::shared_ptr<Operation> operation) : operation_(std::move(operation)) {}

  bool done() const { return operation_->done.HasBeenNotified(); }

  // Whether every rank has arrived, so that it will end soon, one way or the other.
  bool agreed() const { return operation_->agreed; }

  // Lends this thread to the operation, and returns whether it is done.
  bool WaitFor(absl::Duration timeout) const {
    if (!done()) operation_->streams[0]->Help([&] { return done(); });
    return operation_->done.WaitForNotificationWithTimeout(timeout);
  }

  // An operation of a solo Client can be lent as many threads as it has lanes. Each calls Lend with
  // its own number, and is busy until the operation is done. One of them must be number 0.
  int lanes() const { return static_cast<int>(operation_->streams.size()); }
  void Lend(int thread) const {
    if (thread < lanes()) operation_->streams[thread]->HelpUntil([&] { return done(); });
  }

  absl::Status Wait() const {
    WaitFor(absl::InfiniteDuration());
    return operation_->outcome;
  }

  // Once a step is done: for each tensor, whether any rank had a gradient for it.
  const std::vector<uint8_t>& active() const { return operation_->active; }
  // What ReadReport and ReadState fetched, once done.
  const StepReport& report() const { return operation_->report; }
  const std::vector<int64_t>& steps() const { return operation_->state.steps; }

 private:
  std::shared_ptr<Operation> operation_;
};

}  // namespace gradweld
