#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/completion.h"
#include "common/core/exact_sum.h"
#include "common/core/protocol.h"
#include "common/device/stream.h"

namespace gradweld {

// An optimizer's state in host memory, for each of its Route's tensors.
struct StateView {
  std::vector<std::array<float*, kPlanes>> planes;  // Null where the tensor has no such plane.
  std::vector<int64_t> steps;
};

// Adds up the lanes' squares between the two phases of a clipped step.
class SquaresMeeting {
 public:
  void Expect(int64_t lanes) { missing_ = lanes; }

  // Returns whether this lane was the last.
  bool Add(const ExactSum& squares) {
    const absl::MutexLock lock(&mutex_);
    total_.Add(squares);
    return --missing_ == 0;
  }

  bool complete() const { return missing_ == 0; }

  ExactSum total() const {
    const absl::MutexLock lock(&mutex_);
    return total_;
  }

 private:
  std::atomic<int64_t> missing_ = 0;
  mutable absl::Mutex mutex_;
  ExactSum total_ ABSL_GUARDED_BY(mutex_) = {};
};

// One of an optimizer's operations, as its Handle and the Tasks that carry it out share it.
struct Operation final : Completion {
  std::shared_ptr<const Route> route;
  Proposal proposal;
  std::string encoded_proposal;

  // For each tensor of the Route, in device memory. See Phase.
  std::vector<std::byte*> inputs;
  std::vector<std::byte*> values;
  StateView state;  // Read by kLoadState, and filled in by kReadState.
  StepReport report{};
  std::vector<uint8_t> active;  // As in the Verdict.

  std::vector<Stream*> streams;  // Of the lanes that it involves, the lead's first.
  std::atomic<bool> agreed = false;
  SquaresMeeting squares;
  std::atomic<int> unfinished_lanes = 0;
};

}  // namespace gradweld
