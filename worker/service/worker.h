#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/device/host.h"
#include "common/rpc/connection.h"
#include "common/rpc/server.h"
#include "common/telemetry/log.h"
#include "common/telemetry/metrics.h"
#include "worker/engine/engine.h"

namespace gradweld {

struct WorkerOptions {
  CoordinatorTarget coordinator;
  std::string name;  // By default, made from its address and process id.
  std::string host_identity = HostIdentity();
  DeviceId device;
  int64_t memory_bytes = 0;
  std::vector<int64_t> pool_bytes;  // For each stream. By default, equal shares of the memory.
  StreamPolicy policy = StreamPolicy::kLeastLoad;
  // Asked at every heartbeat, if it is set. Once it fails, the worker is unhealthy for good.
  std::function<absl::StatusOr<MemoryInfo>()> probe;

  // It listens only where an address is given.
  std::optional<Address> rpc;
  std::optional<Address> data;
  std::optional<Address> metrics;
  std::string advertise;  // The host by which others reach it.

  // Whether to wait for a lost coordinator to come back.
  bool reconnects = true;
};

// Puts an Engine at a coordinator's command, and behind a data port, gRPC and Prometheus.
class Worker {
 public:
  // Returns once the coordinator has enrolled it. The Streams must outlive it.
  static absl::StatusOr<std::unique_ptr<Worker>> Create(WorkerOptions options,
                                                        const Streams& streams);
  ~Worker();

  const v1::WorkerInfo& info() const { return info_; }
  LinkHost& link_host() { return engine_; }
  const Engine& engine() const { return engine_; }

 private:
  Worker(WorkerOptions options, const Streams& streams, const std::shared_ptr<Device>& device);

  absl::Status Listen();
  absl::Status Enroll(absl::Duration patience);
  void Attend();
  // Returns why the connection ended.
  absl::Status Obey(Connection& connection);
  std::shared_ptr<Connection> connection();
  void Probe();
  v1::WorkerStats Stats();
  v1::WorkerStatus Status();
  std::vector<Metric> Metrics();

  const WorkerOptions options_;
  v1::WorkerInfo info_;
  absl::Notification stopping_;
  absl::Notification stopped_;

  absl::Mutex mutex_;
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);
  uint64_t id_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::StatusOr<MemoryInfo> probed_ ABSL_GUARDED_BY(mutex_) = MemoryInfo();

  Assignments assignments_;
  Engine engine_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<MetricsServer> metrics_;
  std::unique_ptr<RpcServer> server_;
  std::thread thread_;
};

}  // namespace gradweld
