#pragma once

// What the commands that run daemons share.

#include <memory>

#include "absl/time/time.h"
#include "common/device/device.h"
#include "coordinator/service/coordinator.h"
#include "node/program/commands.h"
#include "worker/streams/assignments.h"

namespace gradweld {

// Raises the limit on descriptors, and holds signals back for AwaitSignal. Call before any thread
// is started.
void BecomeDaemon();

enum class Signal : uint8_t { kNone, kStop, kChildEnded };
Signal AwaitSignal(absl::Duration timeout = absl::InfiniteDuration());

// Writes a line to standard output at once, for scripts that wait for it.
void Announce(const std::string& line);

absl::StatusOr<std::unique_ptr<Coordinator>> StartCoordinator(const Token& token,
                                                              const ListenFlags& flags);

struct Resources {
  DeviceId device;
  int64_t memory_bytes = 0;
  int streams = 0;
  std::vector<int64_t> pool_bytes;  // For each stream, or none.
  StreamPolicy policy = {};
};

// What the flags leave open is divided among `workers` workers.
absl::StatusOr<Resources> ResolveResources(const ResourceFlags& flags, int workers);

}  // namespace gradweld
