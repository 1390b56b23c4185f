#include "worker/engine/engine.h"

namespace gradweld {

absl::Status Engine::Open(const v1::OpenJob& open) {
  const JobId id = open.job();
  HostedJob::Options options{
      .id = id,
      .key = open.key(),
      .topology = FromProto(open.topology()),
      .fusion_strategy = open.fusion_strategy(),
      .first_lane = open.first_lane(),
      .lanes = open.lanes(),
      .device = device_,
      .fail_job = [this, id](const absl::Status& error) { fail_job_(id, error); }};
  GW_ASSIGN(auto job, HostedJob::Create(std::move(options), streams_, table_, counters_));
  const absl::MutexLock lock(&mutex_);
  jobs_.emplace(id, std::move(job));
  return absl::OkStatus();
}

absl::Status Engine::Install(const v1::InstallRoute& install) {
  const std::shared_ptr<HostedJob> job = Find(install.job());
  if (!job) return NoSuchJob();
  GW_ASSIGN(Route route, FromProto(install.route()));
  absl::Status outcome = job->Install(std::move(route), install.neighbours_bytes());
  if (!outcome.ok()) Trim();
  return outcome;
}

void Engine::Drop(const v1::DropRoute& drop) {
  if (const std::shared_ptr<HostedJob> job = Find(drop.job())) job->Drop(drop.route());
  Trim();
}

// Stopping a job waits for its Streams, so the last reference goes after the lock is released.
void Engine::Close(JobId job) {
  absl::ReleasableMutexLock lock(&mutex_);
  auto closing = jobs_.extract(job);
  lock.Release();
  closing = {};
  Trim();
}

void Engine::CloseAll() {
  absl::ReleasableMutexLock lock(&mutex_);
  auto closing = std::exchange(jobs_, {});
  lock.Release();
  closing.clear();
  Trim();
}

void Engine::Trim() {
  table_.memory().Trim();
  table_.pinned().Trim();
}

absl::StatusOr<std::vector<LentState>> Engine::Lend(JobId job, RouteId route) const {
  const std::shared_ptr<HostedJob> found = Find(job);
  if (!found) return absl::UnavailableError("the job is over");
  return found->Lend(route);
}

absl::Status Engine::Accept(const LinkRequest& request, const MakeLink& make) {
  const std::shared_ptr<HostedJob> job = Find(request.job);
  return job ? job->Accept(request, make) : NoSuchJob();
}

std::shared_ptr<HostedJob> Engine::Find(JobId job) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? nullptr : found->second;
}

v1::WorkerStats Engine::Stats() const {
  v1::WorkerStats stats;
  stats.set_buffer_bytes(counters_.buffer_bytes);
  stats.set_links(static_cast<int>(counters_.links));
  stats.set_updated_elements(counters_.updated_elements);
  for (int i = 0; i < kTransports; ++i) {
    v1::Traffic& traffic = *stats.add_traffic();
    traffic.set_transport(NameOf(static_cast<Transport>(i)));
    traffic.set_received_bytes(counters_.received_bytes[i]);
    traffic.set_sent_bytes(counters_.sent_bytes[i]);
  }
  const absl::MutexLock lock(&mutex_);
  stats.set_jobs(static_cast<int>(jobs_.size()));
  for (const auto& [id, job] : jobs_) {
    stats.set_state_bytes(stats.state_bytes() + job->state_bytes());
    if (job->lead() != nullptr) (*stats.mutable_fusion())[id] = job->lead()->Status();
  }
  return stats;
}

}  // namespace gradweld
