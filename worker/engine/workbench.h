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
};

// What a lane works with, from one operation to the next.
class Workbench {
 public:
  static absl::StatusOr<std::unique_ptr<Workbench>> Create(DeviceId id, Counters& counters);

  Device& device() const { return *device_; }
  Kernels& kernels() const { return *kernels_; }
  Counters& counters() const { return counters_; }
  Ledger* ledger() const { return ledger_.as<Ledger>(); }

  // Device memory for one chunk's sums. It lasts until the next call.
  absl::StatusOr<float*> Scratch(int64_t elements);

 private:
  explicit Workbench(Counters& counters) : counters_(counters), held_(counters.buffer_bytes) {}

  Counters& counters_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Kernels> kernels_;
  Buffer ledger_;
  Buffer scratch_;
  Held held_;
};

}  // namespace gradweld
