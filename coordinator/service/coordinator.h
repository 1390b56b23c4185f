#pragma once

#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/rpc/server.h"
#include "common/telemetry/metrics.h"
#include "coordinator/jobs/cluster.h"

namespace gradweld {

struct CoordinatorOptions {
  RpcServer::Options rpc;
  std::optional<Address> metrics;
  bool quiet = false;  // See Cluster.
  // Serves one Collect call, on a thread of its own. `target` is where this coordinator listens.
  std::function<absl::Status(const std::string& target, CollectStream&)> collect;
};

// Puts a Cluster behind gRPC, a clock and a Prometheus endpoint.
class Coordinator final : private CoordinatorHandler {
 public:
  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(const CoordinatorOptions& options);
  // Fails the jobs that are still running.
  ~Coordinator() override;

  const std::string& target() const { return server_->target(); }
  // Empty if there is no endpoint.
  const std::string& metrics_address() const { return metrics_address_; }
  v1::ClusterStatus GetStatus() override;

 private:
  explicit Coordinator(const CoordinatorOptions& options)
      : collect_(options.collect), cluster_(options.quiet) {}

  PeerId Connected(std::shared_ptr<PeerStream> stream) override;
  void Received(PeerId peer, const v1::Report& report) override;
  void Disconnected(PeerId peer) override;
  absl::Status Collect(CollectStream& stream) override;

  void Deliver() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Tick();
  std::vector<Metric> Metrics();

  const decltype(CoordinatorOptions::collect) collect_;
  std::string target_ ABSL_GUARDED_BY(mutex_);

  absl::Mutex mutex_;
  Cluster cluster_ ABSL_GUARDED_BY(mutex_);
  std::map<PeerId, std::shared_ptr<PeerStream>> streams_ ABSL_GUARDED_BY(mutex_);

  absl::Notification stopping_;
  std::thread ticker_;
  std::string metrics_address_;
  std::unique_ptr<MetricsServer> metrics_;
  std::unique_ptr<RpcServer> server_;
};

}  // namespace gradweld
