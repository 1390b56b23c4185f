#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "client/handle.h"
#include "client/port.h"

namespace gradweld {

// Runs the operations of a rank's optimizer, in order, on its Ports. Each goes to lane 0 first,
// which finds out whether the ranks agree, and only then to the other lanes that own a part of it.
// Thread-safe.
class Dispatcher {
 public:
  // Called from a Stream when a lane's Port breaks. The operation then waits for Fail().
  using OnBreak = std::function<void(int lane, const absl::Status&)>;

  struct Progress {
    uint64_t started = 0;  // Collective operations.
    std::string last;
    uint64_t steps = 0;
    uint64_t skips = 0;  // Among those steps, as far as the workers have told.
  };

  explicit Dispatcher(OnBreak on_break) : on_break_(std::move(on_break)) {}

  // Call once, before Submit, with a Port for each lane.
  void Start(std::vector<std::unique_ptr<Port>> ports);

  // The operation may not start until its Handle is waited for.
  Handle Submit(std::shared_ptr<Operation> operation);

  // Closes the Ports, and ends waiting and later operations with the first `error` given.
  void Fail(const absl::Status& error);

  Progress progress() const;

 private:
  Task Lead(std::unique_ptr<Port> port);
  Task Follow(int lane, std::unique_ptr<Port> port);
  Task RunAsLead(Port& port, Operation& operation);
  void EnlistFollowers(Operation& operation);
  std::shared_ptr<Operation> Front();
  bool HasReadWaiting();
  void FinishFront(absl::Status outcome);

  const OnBreak on_break_;
  std::vector<Stream*> streams_;               // For each lane.
  std::vector<std::atomic<Operation*>> work_;  // For each lane: what it should take up next.

  mutable absl::Mutex mutex_;
  std::deque<std::shared_ptr<Operation>> queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Progress progress_ ABSL_GUARDED_BY(mutex_);

  TaskGroup tasks_;
};

}  // namespace gradweld
