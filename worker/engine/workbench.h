#pragma once

#include <memory>

#include "worker/engine/counters.h"
#include "worker/kernels/kernels.h"
#include "worker/state/shard_store.h"

namespace gradweld {

// One lane's part of an installed Route.
struct LaneRoute {
  const Shard& shard() const { return route->shards[lane]; }
  const RouteSpec& spec() const { return route->spec; }

  std::shared_ptr<const Route> route;
  int lane = 0;
  ShardStore store;
  int64_t widest_element = sizeof(float);  // In bytes, over the planes of all tensors.
};

// What a lane works with, from one operation to the next.
class Workbench {
 public:
  static absl::StatusOr<std::unique_ptr<Workbench>> Create(DeviceId id, Counters& counters);

  Device& device() const { return *device_; }
  Kernels& kernels() const { return *kernels_; }
  Counters& counters() const { return counters_; }
  Ledger* ledger() const { return ledger_.as<Ledger>(); }

  // In device memory.
  const ExactSum* zero() const { return &(ledger() + 1)->squares; }
  // How many steps the kernels have skipped. Reading it does not wait for them.
  uint64_t* skips() const { return skips_.as<uint64_t>(); }

  // Device memory for one chunk's sums. It lasts until the next call.
  absl::StatusOr<std::byte*> Scratch(int64_t size);

 private:
  explicit Workbench(Counters& counters) : counters_(counters), held_(counters.buffer_bytes) {}

  Counters& counters_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Kernels> kernels_;
  Buffer ledger_;  // And a second, which stays blank.
  Buffer skips_;
  Buffer scratch_;
  Held held_;
};

}  // namespace gradweld
