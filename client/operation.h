#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/arrivals.h"
#include "client/completion.h"
#include "common/core/exact_sum.h"
#include "common/core/protocol.h"
#include "common/device/device.h"
#include "common/device/stream.h"

namespace gradweld {

// An optimizer's state in host memory, for each of its Route's tensors.
struct StateView {
  std::vector<uint8_t> chosen;                          // Whether it is read or loaded.
  std::vector<std::array<std::byte*, kPlanes>> planes;  // Null where it has no such plane.
  std::vector<int64_t> steps;                           // As in SliceHeader. Only for loading.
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
  bool in_background() const { return proposal.action == Action::kShip || proposal.shipped; }

  void End(absl::Status outcome) {
    Finish(std::move(outcome));
    if (arrivals) arrivals->Close();
  }

  std::shared_ptr<const Route> route;
  Proposal proposal;
  std::string encoded_proposal;

  // For each tensor of the Route, in device memory. See Phase.
  std::vector<std::byte*> inputs;
  std::vector<std::byte*> values;
  ExactSum* outside_squares = nullptr;  // See StepRequest.
  StateView state;  // Read by kLoadState, and filled in by kReadSteps and kReadState.

  // The CUDA streams that make its inputs, and marks in them that it must wait for.
  std::vector<uint64_t> producers;
  std::vector<Marker> markers;
  // If set, the lead calls these just before it proposes, and once it has been carried out.
  std::function<void(Operation&)> prepare;
  std::function<void(const Operation&)> conclude;
  std::optional<Arrivals> arrivals;  // Of a step of shipped gradients.

  Verdict verdict;                  // Lane 0's, once it has accepted.
  std::vector<Epilogue> epilogues;  // For each lane.

  std::vector<Stream*> streams;  // Of the lanes that it involves, the lead's first.
  std::atomic<bool> agreed = false;
  SquaresMeeting squares;
  std::atomic<int> unfinished_lanes = 0;
};

}  // namespace gradweld
