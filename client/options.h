#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/core/lent_state.h"
#include "common/device/device.h"
#include "common/rpc/connection.h"
#include "common/transport/listener.h"

namespace gradweld {

// A worker in the client's own process.
struct LocalWorker {
  std::string incarnation;
  LinkHost* host = nullptr;
  std::function<absl::StatusOr<std::vector<LentState>>(JobId, RouteId)> lend;
};

struct ClientOptions {
  CoordinatorTarget coordinator;
  std::string job;  // The same on every rank.
  int rank = 0;
  int world_size = 1;
  bool optimizes = false;       // Whether it will run an optimizer, beside collectives.
  DeviceId device;              // Where its parameters are.
  bool offload = false;         // Its state must be on CPU workers.
  std::string fusion_strategy;  // To begin with. Empty for the default.
  // How long to wait for a rank that is alive.
  absl::Duration timeout = absl::Minutes(30);

  std::string host;  // Equal for ranks that share one. By default it is found out.
  std::optional<LocalWorker> local_worker;
  bool force_tcp = false;               // For every worker but the local one.
  std::optional<LinkSizes> link_sizes;  // By default, chosen for each Link.
  std::optional<int64_t> chunk_bytes;   // Of collectives. By default, chosen for the transport.
};

}  // namespace gradweld
