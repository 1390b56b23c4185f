#include "coordinator/jobs/cluster.h"

#include <algorithm>

#include "common/core/text.h"

namespace gradweld {
namespace {

constexpr int kMaxWorldSize = 4096;
constexpr size_t kMaxNameBytes = 256;

template <class Map>
auto KeysOf(const Map& map) {
  std::vector<typename Map::key_type> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace

PeerId Cluster::Connected(absl::Time now) {
  peers_[++last_peer_].heard = now;
  state_.outbox.To(last_peer_).set_ping(last_ping_);
  return last_peer_;
}

void Cluster::Received(PeerId peer, const v1::Report& report, absl::Time now) {
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  found->second.heard = now;
  if (const JobId job = found->second.job; job != 0) {
    Settle(job, jobs_.at(job).FromTrainer(found->second.rank, report));
  } else if (state_.workers.contains(peer)) {
    FromWorker(peer, report);
  } else {
    absl::Status refusal = absl::InvalidArgumentError("a stream must begin with enroll or join");
    if (report.has_enroll()) refusal = Enroll(peer, report.enroll());
    if (report.has_join()) refusal = Join(peer, report.join(), now);
    if (!refusal.ok()) Dismiss(peer, refusal);
  }
}

absl::Status Cluster::Enroll(PeerId peer, const v1::WorkerInfo& info) {
  if (info.streams() < 1 || info.memory_bytes() < 0) {
    return absl::InvalidArgumentError("a worker needs at least one stream, and a memory budget");
  }
  state_.workers[peer].info = info;
  state_.outbox.To(peer).set_enrolled(peer);
  Note(Severity::kInfo,
       absl::StrCat(info.name(), " enrolled with ", FormatBytes(info.memory_bytes())));
  return absl::OkStatus();
}

absl::Status Cluster::Join(PeerId peer, const v1::Join& join, absl::Time now) {
  if (join.rank() < 0 || join.rank() >= join.world_size() || join.world_size() > kMaxWorldSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot be rank ", join.rank(), " of ", join.world_size(),
                     ": ranks count from 0, and a job has at most ", kMaxWorldSize));
  }
  if (join.job().empty() || join.job().size() > kMaxNameBytes || !(join.timeout_seconds() > 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("a job needs a name of 1 to ", kMaxNameBytes, " bytes, and a timeout"));
  }
  JobId& id = job_by_name_[join.job()];
  if (id == 0) {
    id = ++last_job_;
    jobs_.try_emplace(id, id, RandomHex(32), join, state_, now);
    Note(Severity::kInfo, absl::StrCat("job ", id, " began, with world size ", join.world_size()));
  }
  Job& job = jobs_.at(id);
  GW_TRY(job.CheckVacancy(join));
  peers_.at(peer) = {.heard = now, .job = id, .rank = join.rank()};
  Settle(id, job.Add(peer, join, now));
  return absl::OkStatus();
}

void Cluster::FromWorker(PeerId peer, const v1::Report& report) {
  if (report.has_leave()) return Lose(peer, "was stopped", Severity::kInfo);
  WorkerRecord& worker = state_.workers.at(peer);
  if (report.has_worker_heartbeat()) {
    const bool was_healthy = worker.healthy();
    worker.stats = report.worker_heartbeat().stats();
    worker.answered_ping = report.worker_heartbeat().ping();
    if (was_healthy && !worker.healthy()) {
      EndJobsOf(peer, "is unhealthy (" + Printable(worker.stats.fault()) + ")", Severity::kError);
    }
    return;
  }
  // The job may have ended while this was on its way.
  const auto job = jobs_.find(report.has_ack() ? report.ack().job() : report.failure().job());
  if (job == jobs_.end() || !job->second.Uses(peer)) return;
  Settle(job->first, report.has_ack() ? job->second.FromWorker(peer, report.ack())
                                      : FromProto(report.failure().error()));
}

void Cluster::Settle(JobId id, const absl::Status& outcome) {
  Job& job = jobs_.at(id);
  if (outcome.ok() && !job.AllLeft()) return;
  job.End(outcome);
  v1::ClusterCounters& counters = state_.counters;
  if (outcome.ok()) {
    counters.set_jobs_finished(counters.jobs_finished() + 1);
    Note(Severity::kInfo, absl::StrCat("job ", id, " finished"));
  } else {
    counters.set_jobs_failed(counters.jobs_failed() + 1);
    Note(Severity::kError, absl::StrCat("job ", id, " failed: ", outcome.message()));
  }
  std::erase_if(peers_, [&](const auto& entry) { return entry.second.job == id; });
  job_by_name_.erase(job.name());
  jobs_.erase(id);
}

void Cluster::Disconnected(PeerId peer) { Lose(peer, "exited or was killed"); }

void Cluster::Lose(PeerId peer, const std::string& how, Severity severity) {
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  const Peer lost = found->second;
  if (lost.job != 0 && !jobs_.at(lost.job).HasLeft(lost.rank)) {
    Settle(lost.job, absl::UnavailableError(absl::StrCat("rank ", lost.rank, " ", how)));
    return;
  }
  if (const auto worker = state_.workers.find(peer); worker != state_.workers.end()) {
    EndJobsOf(peer, how, severity);
    state_.workers.erase(worker);
    state_.counters.set_workers_lost(state_.counters.workers_lost() + 1);
  }
  Dismiss(peer, absl::UnavailableError("the coordinator found that this process " + how));
}

void Cluster::EndJobsOf(PeerId worker, const std::string& how, Severity severity) {
  const std::string loss = absl::StrCat(Printable(state_.workers.at(worker).info.name()), " ", how);
  Note(severity, loss);
  for (const JobId id : KeysOf(jobs_)) {
    if (!jobs_.at(id).Uses(worker)) continue;
    Settle(id, absl::UnavailableError(loss + ", and its part of the job's state is lost"));
  }
}

void Cluster::Dismiss(PeerId peer, const absl::Status& reason) {
  *state_.outbox.To(peer).mutable_end() = ToProto(reason);
  peers_.erase(peer);
}

void Cluster::Tick(absl::Time now) {
  // If this process was itself stopped, or the clock jumped, the peers' silence means nothing.
  const absl::Duration gap = now - std::exchange(last_tick_, now);
  const bool was_paused = gap > 3 * kPingInterval;
  for (const PeerId id : KeysOf(peers_)) {
    const auto peer = peers_.find(id);
    if (peer == peers_.end()) continue;
    if (was_paused) peer->second.heard = now;
    if (now - peer->second.heard >= kLease) {
      Lose(id, "stopped answering for " + absl::FormatDuration(kLease));
    }
  }
  for (const JobId id : KeysOf(jobs_)) Settle(id, jobs_.at(id).Tick(now));
  Ping();
}

uint64_t Cluster::Ping() {
  ++last_ping_;
  for (const auto& [id, peer] : peers_) state_.outbox.To(id).set_ping(last_ping_);
  return last_ping_;
}

bool Cluster::WorkersAnswered(uint64_t ping) const {
  return std::ranges::all_of(state_.workers,
                             [&](const auto& entry) { return entry.second.answered_ping >= ping; });
}

void Cluster::Shutdown() {
  const absl::Status reason = absl::UnavailableError("the coordinator was shut down");
  for (const JobId id : KeysOf(jobs_)) Settle(id, reason);
  for (const PeerId id : KeysOf(peers_)) Dismiss(id, reason);
  state_.workers.clear();
}

v1::ClusterStatus Cluster::Status() const {
  v1::ClusterStatus status;
  for (const auto& [id, record] : state_.workers) {
    v1::WorkerStatus& worker = *status.add_workers();
    worker.set_id(id);
    *worker.mutable_info() = record.info;
    *worker.mutable_stats() = record.stats;
    worker.mutable_stats()->clear_fusion();  // It is shown with the jobs.
  }
  for (const auto& [id, job] : jobs_) *status.add_jobs() = job.Status();
  *status.mutable_counters() = state_.counters;
  return status;
}

}  // namespace gradweld
