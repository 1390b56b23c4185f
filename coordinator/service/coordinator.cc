#include "coordinator/service/coordinator.h"

#include "absl/time/clock.h"

namespace gradweld {

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(
    const CoordinatorOptions& options) {
  std::unique_ptr<Coordinator> self(new Coordinator(options));
  Coordinator* const coordinator = self.get();
  if (options.metrics) {
    GW_ASSIGN(self->metrics_, MetricsServer::Create(*options.metrics, [coordinator] {
                return coordinator->Metrics();
              }));
    self->metrics_address_ = self->metrics_->address().ToString();
  }
  GW_ASSIGN(self->server_, RpcServer::ForCoordinator(options.rpc, *self));
  {
    const absl::MutexLock lock(&self->mutex_);
    self->target_ = self->target();
  }
  self->ticker_ = std::thread([coordinator] {
    while (!coordinator->stopping_.WaitForNotificationWithTimeout(kPingInterval)) {
      coordinator->Tick();
    }
  });
  return self;
}

Coordinator::~Coordinator() {
  stopping_.Notify();
  if (ticker_.joinable()) ticker_.join();
  {
    const absl::MutexLock lock(&mutex_);
    cluster_.Shutdown();
    Deliver();
  }
  server_.reset();
}

PeerId Coordinator::Connected(std::shared_ptr<PeerStream> stream) {
  const absl::MutexLock lock(&mutex_);
  const PeerId peer = cluster_.Connected(absl::Now());
  streams_[peer] = std::move(stream);
  Deliver();
  return peer;
}

void Coordinator::Received(PeerId peer, const v1::Report& report) {
  const absl::MutexLock lock(&mutex_);
  cluster_.Received(peer, report, absl::Now());
  Deliver();
}

void Coordinator::Disconnected(PeerId peer) {
  const absl::MutexLock lock(&mutex_);
  cluster_.Disconnected(peer);
  Deliver();
}

void Coordinator::Tick() {
  const absl::MutexLock lock(&mutex_);
  cluster_.Tick(absl::Now());
  Deliver();
}

v1::ClusterStatus Coordinator::GetStatus() {
  const absl::MutexLock lock(&mutex_);
  const uint64_t ping = cluster_.Ping();
  Deliver();
  const auto answered = [&] { return cluster_.WorkersAnswered(ping); };
  mutex_.AwaitWithTimeout(absl::Condition(&answered), absl::Milliseconds(500));
  v1::ClusterStatus status = cluster_.Status();
  status.set_metrics_address(metrics_address_);
  return status;
}

absl::Status Coordinator::Collect(CollectStream& stream) {
  if (!collect_) return absl::UnimplementedError("only a coordinator daemon takes this call");
  mutex_.LockWhen(absl::Condition(+[](std::string* target) { return !target->empty(); }, &target_));
  const std::string target = target_;
  mutex_.Unlock();
  return collect_(target, stream);
}

void Coordinator::Deliver() {
  for (auto& [peer, command] : cluster_.TakeLetters()) {
    const auto stream = streams_.find(peer);
    if (stream == streams_.end()) continue;
    const bool last = command.has_end();
    stream->second->Send(std::move(command));
    if (last) {
      stream->second->Close();
      streams_.erase(stream);
    }
  }
}

std::vector<Metric> Coordinator::Metrics() {
  const absl::MutexLock lock(&mutex_);
  const v1::ClusterStatus status = cluster_.Status();
  const v1::ClusterCounters& counters = status.counters();
  std::vector<Metric> metrics = {
      {"gradweld_workers", "Workers that are enrolled and alive.", status.workers_size()},
      {"gradweld_workers_lost_total", "Workers that stopped or died.", counters.workers_lost()},
      {"gradweld_jobs", "Jobs that are joining or running.", status.jobs_size()},
      {"gradweld_jobs_finished_total", "Jobs whose ranks all left.", counters.jobs_finished()},
      {"gradweld_jobs_failed_total", "Jobs that ended with an error.", counters.jobs_failed()},
      {"gradweld_routes_sealed_total", "Routes issued.", counters.routes_sealed()},
      {"gradweld_fusion_groups_sealed_total", "Fusion groups in those Routes.",
       counters.fusion_groups_sealed()},
  };
  for (const v1::JobStatus& job : status.jobs()) {
    const std::map<std::string, std::string> labels = {{"job_id", std::to_string(job.id())}};
    metrics.push_back({"gradweld_job_steps_total", "Optimizer steps that the job has finished.",
                       job.steps(), labels});
    metrics.push_back({"gradweld_job_skipped_steps_total",
                       "Steps skipped because the gradient was not finite.", job.skipped_steps(),
                       labels});
    metrics.push_back({"gradweld_job_state_bytes", "Worker memory reserved for the job.",
                       job.state_bytes(), labels});
    for (const auto& [collective, counters] : job.fusion().collectives()) {
      auto more = labels;
      more["collective"] = collective;
      metrics.push_back({"gradweld_job_collectives_total", "Collectives that the ranks agreed on.",
                         counters.operations_submitted(), more});
      metrics.push_back(
          {"gradweld_job_collective_bytes_total", "Their size.", counters.bytes_submitted(), more});
      for (const auto& [reason, groups] : counters.groups_by_reason()) {
        more["reason"] = reason;
        metrics.push_back(
            {"gradweld_job_fusion_groups_total", "Groups of collectives sealed.", groups, more});
      }
    }
  }
  return metrics;
}

}  // namespace gradweld
