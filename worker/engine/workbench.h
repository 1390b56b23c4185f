#pragma once

#include <memory>

#include "worker/engine/counters.h"
#include "worker/kernels/kernels.h"
#include "worker/state/shard_store.h"
#include "worker/streams/assignments.h"

namespace gradweld {

// One lane's part of an installed Route. It has all the memory that a step needs, so none can fail
// for lack of it.
struct LaneRoute {
  const Shard& shard() const { return route->shards[lane]; }
  const RouteSpec& spec() const { return route->spec; }

  std::shared_ptr<const Route> route;
  int lane = 0;
  ShardStore store;
  int64_t widest_element = sizeof(float);  // In bytes, over the planes of all tensors.
  int64_t widest_weight = 2;               // Likewise over the weights.
  Buffer scratch;                          // For one chunk's sums, if it makes any.
};

// What a lane works with, from one operation to the next.
class Workbench {
 public:
  // Takes a Seat for `request`, whose fence it fills in.
  static absl::StatusOr<std::unique_ptr<Workbench>> Create(DeviceId id, Assignments& table,
                                                           Assignments::Request request,
                                                           Counters& counters);

  Device& device() const { return *device_; }
  Kernels& kernels() const { return *kernels_; }
  Assignments::Seat& seat() const { return *seat_; }
  Counters& counters() const { return counters_; }
  Ledger* ledger() const { return ledger_.as<Ledger>(); }

  absl::Status ClearSquares() const {
    return device_->Copy(&ledger()->squares, &(ledger() + 1)->squares, sizeof(ExactSum));
  }
  // How many steps the kernels have skipped. Reading it does not wait for them.
  uint64_t* skips() const { return skips_.as<uint64_t>(); }

 private:
  explicit Workbench(Counters& counters) : counters_(counters) {}

  Counters& counters_;
  std::shared_ptr<Device> device_;
  std::unique_ptr<Assignments::Seat> seat_;
  std::unique_ptr<Kernels> kernels_;
  Buffer ledger_;  // And a second, which stays blank.
  Buffer skips_;
};

}  // namespace gradweld
