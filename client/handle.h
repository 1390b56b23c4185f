#pragma once

#include <functional>
#include <memory>

#include "absl/time/time.h"
#include "client/arrivals.h"
#include "client/completion.h"
#include "common/core/protocol.h"
#include "common/rpc/messages.h"

namespace gradweld {

// The result of an operation. The operation's tensors must stay valid until it is done, whatever
// its outcome; from then on nothing touches them. A step on a GPU's own worker is done when it is
// queued on the CUDA stream, and anything else when its results are there. A Handle that is not yet
// done must not outlive its Client.
class Handle {
 public:
  explicit Handle(std::shared_ptr<Completion> operation) : operation_(std::move(operation)) {}

  // Asking leaves a collective in its fusion group.
  bool done() const { return operation_->done(); }
  // Likewise, but asking in vain for two seconds counts as waiting, so a loop on this ends.
  bool Poll() const;
  // Counts as waiting, without blocking.
  void Urge() const;
  // Lends this thread to the operation, and returns whether it is done.
  bool WaitFor(absl::Duration timeout) const;
  absl::Status Wait() const;
  // `callback` may run on a Stream, so it must not block.
  void OnDone(std::function<void()> callback) const { operation_->OnDone(std::move(callback)); }

  // Once a recv is done: the rank that sent.
  int source() const;
  // Once Client::Fusion is done.
  const v1::FusionReply& fusion() const;

  // The rest is for an optimizer's operations.

  // Whether every rank has arrived, so that it will end soon, one way or the other.
  bool agreed() const;
  // An operation of a solo Client can be lent as many threads as it has lanes. Each calls Lend with
  // its own number, and is busy until the operation is done. One of them must be number 0.
  int lanes() const;
  void Lend(int thread) const;
  // Once it is done: lane 0's answer, or a blank one if it never began. That has the tensors that a
  // step wrote, a meeting's notes, and what ReadReport fetched.
  const Verdict& verdict() const;
  // Of a step of shipped gradients, which runs whether or not it is waited for.
  const Arrivals& arrivals() const;
  // Once ReadSteps is done.
  const std::vector<int64_t>& steps() const;

 private:
  template <class Kind>
  Kind& As() const {
    return dynamic_cast<Kind&>(*operation_);
  }

  std::shared_ptr<Completion> operation_;
};

}  // namespace gradweld
