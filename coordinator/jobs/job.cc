#include "coordinator/jobs/job.h"

#include <algorithm>

#include "common/core/text.h"
#include "common/rpc/fusion_policy.h"

namespace gradweld {
namespace {

constexpr absl::Duration kFirstWarning = absl::Seconds(30);
// Workers that were started together with the trainers get this long to enroll.
constexpr absl::Duration kWorkerPatience = absl::Seconds(4);

const char* NameOf(v1::DeviceKind kind) { return kind == v1::DEVICE_KIND_CPU ? "cpu" : "cuda"; }

std::string Format(absl::Duration duration) {
  return absl::FormatDuration(absl::Trunc(duration, absl::Seconds(1)));
}

}  // namespace

Job::Job(JobId id, std::string key, const v1::Join& first, ClusterState& cluster, absl::Time now)
    : id_(id),
      key_(std::move(key)),
      name_(first.job()),
      world_size_(first.world_size()),
      device_kind_(first.device_kind()),
      offload_(first.offload()),
      timeout_(absl::Seconds(first.timeout_seconds())),
      cluster_(cluster),
      waiting_since_(now),
      next_warning_(std::min(kFirstWarning, timeout_ / 2)) {}

absl::Status Job::CheckVacancy(const v1::Join& join) const {
  if (!ranks_.contains(join.rank()) && std::ssize(ranks_) < world_size_) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat("the job '", Printable(name_),
                                               "' has no room for rank ", join.rank(),
                                               ". Is the name in use by another run?"));
}

absl::Status Job::Add(PeerId peer, const v1::Join& join, absl::Time now) {
  const int other = ranks_.empty() ? join.rank() : ranks_.begin()->first;
  ranks_[join.rank()] = {.peer = peer, .join = join};
  if (join.world_size() != world_size_) {
    return absl::InvalidArgumentError(
        BothSides("the world size", other, world_size_, join.rank(), join.world_size()));
  }
  if (join.device_kind() != device_kind_) {
    return absl::InvalidArgumentError(BothSides("the device", other, NameOf(device_kind_),
                                                join.rank(), NameOf(join.device_kind())));
  }
  if (join.offload() != offload_) {
    return absl::InvalidArgumentError(BothSides("offload", other, offload_ ? "True" : "False",
                                                join.rank(), offload_ ? "False" : "True"));
  }
  if (const std::string& strategy = join.fusion_strategy(); !strategy.empty()) {
    GW_TRY(ParseStrategy(strategy).status());
    if (!strategy_.empty() && strategy != strategy_) {
      return absl::InvalidArgumentError(
          BothSides("the fusion strategy", strategy_rank_, strategy_, join.rank(), strategy));
    }
    strategy_ = strategy;
    strategy_rank_ = join.rank();
  }
  if (std::ssize(ranks_) < world_size_) return absl::OkStatus();
  waiting_since_ = now;
  return Open(now);
}

absl::Status Job::Open(absl::Time now) {
  std::vector<Assignment> assignments =
      AssignWorkers(cluster_.workers, offload_ ? v1::DEVICE_KIND_CPU : device_kind_, offload_);
  if (assignments.empty()) {
    if (now - waiting_since_ < kWorkerPatience) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("the coordinator has no ", cluster_.workers.empty() ? "" : "healthy ",
                     offload_ ? "CPU workers to offload to" : "workers",
                     ". Start one with `gradweld worker --coordinator ADDRESS`."));
  }
  routes_.emplace(id_, std::move(assignments), cluster_);
  const v1::Topology topology = Survey();
  for (const Assignment& assignment : routes_->assignments()) {
    v1::OpenJob& open = *cluster_.outbox.To(assignment.worker).mutable_open_job();
    open.set_job(id_);
    open.set_key(key_);
    *open.mutable_topology() = topology;
    open.set_fusion_strategy(strategy_);
    open.set_first_lane(assignment.first_lane);
    open.set_lanes(assignment.lanes);
    opening_.insert(assignment.worker);
  }
  return absl::OkStatus();
}

v1::Topology Job::Survey() const {
  v1::Topology topology;
  std::map<std::string, int> hosts;
  std::map<std::string, int> embedding;
  for (const auto& [number, rank] : ranks_) {
    topology.add_host_of_rank(hosts.emplace(rank.join.host_identity(), hosts.size()).first->second);
    topology.set_chunk_bytes(std::max(topology.chunk_bytes(), rank.join.chunk_bytes()));
    if (!rank.join.worker().empty()) embedding.emplace(rank.join.worker(), number);
  }
  const auto find = [](const std::map<std::string, int>& numbers, const std::string& key) {
    return numbers.contains(key) ? numbers.at(key) : -1;
  };
  for (const Assignment& assignment : routes_->assignments()) {
    const v1::WorkerInfo& info = cluster_.workers.at(assignment.worker).info;
    v1::Topology::Worker& worker = *topology.add_workers();
    worker.set_host(find(hosts, info.host_identity()));
    worker.set_rank(find(embedding, info.incarnation()));
    worker.set_lanes(assignment.lanes);
    topology.set_on_gpus(embedding.empty() && info.device_kind() == v1::DEVICE_KIND_CUDA);
  }
  if (topology.on_gpus()) topology.set_chunk_bytes(Topology::kMostChunkBytes);
  return topology;
}

void Job::Admit() {
  v1::Admission admission;
  admission.set_job(id_);
  admission.set_key(key_);
  *admission.mutable_topology() = Survey();
  admission.set_fusion_strategy(strategy_);
  for (const Assignment& assignment : routes_->assignments()) {
    v1::LaneRange& range = *admission.add_lanes();
    *range.mutable_worker() = cluster_.workers.at(assignment.worker).info;
    range.set_first(assignment.first_lane);
    range.set_count(assignment.lanes);
  }
  for (const auto& [number, rank] : ranks_) {
    *cluster_.outbox.To(rank.peer).mutable_admission() = admission;
  }
}

absl::Status Job::FromTrainer(int rank, const v1::Report& report) {
  Rank& member = ranks_.at(rank);
  if (report.has_trainer_heartbeat()) {
    member.progress = report.trainer_heartbeat();
  } else if (report.has_leave()) {
    left_ += std::exchange(member.left, true) ? 0 : 1;
    cluster_.outbox.To(member.peer).mutable_left();
  } else if (report.has_failure() && report.failure().error().code() != 0) {
    return FromProto(report.failure().error());
  } else if (report.has_seal() && routes_) {
    return routes_->Seal(member.peer, rank, report.seal());
  } else {
    return absl::InvalidArgumentError(absl::StrCat("rank ", rank, " sent a message out of turn"));
  }
  return absl::OkStatus();
}

absl::Status Job::FromWorker(PeerId worker, const v1::Ack& ack) {
  const absl::Status outcome = FromProto(ack.error());
  if (ack.route() != 0) {
    routes_->Installed(worker, ack.route(), outcome);
    return absl::OkStatus();
  }
  GW_TRY(outcome);
  if (opening_.erase(worker) == 1 && opening_.empty()) Admit();
  return absl::OkStatus();
}

absl::Status Job::Tick(absl::Time now) {
  return !routes_ && std::ssize(ranks_) == world_size_ ? Open(now) : WatchForLaggards(now);
}

absl::Status Job::WatchForLaggards(absl::Time now) {
  const auto started = [](const auto& entry) {
    return entry.second.left ? 0 : entry.second.progress.started();
  };
  const auto foremost = std::ranges::max_element(ranks_, {}, started);
  std::vector<int> laggards;
  for (int number = 0; number < world_size_; ++number) {
    const auto rank = ranks_.find(number);
    if (rank == ranks_.end() || (!rank->second.left && started(*rank) < started(*foremost))) {
      laggards.push_back(number);
    }
  }
  if (laggards.empty() || awaited_ != started(*foremost)) {
    awaited_ = started(*foremost);
    waiting_since_ = now;
    next_warning_ = std::min(kFirstWarning, timeout_ / 2);
  }
  const absl::Duration waited = now - waiting_since_;
  if (waited < std::min(next_warning_, timeout_)) return absl::OkStatus();

  const std::string wait = absl::StrCat(
      "waited ", Format(waited), " for ", FormatRanks(laggards), " to ",
      routes_ ? "reach its " + Printable(foremost->second.progress.operation()) : "join the job");
  if (waited >= timeout_) {
    return absl::DeadlineExceededError(absl::StrCat("rank ", foremost->first, " ", wait,
                                                    ". Set GRADWELD_TIMEOUT to allow longer."));
  }
  cluster_.outbox.To(foremost->second.peer)
      .set_warning(absl::StrCat("rank ", foremost->first, " has ", wait));
  next_warning_ *= 2;
  return absl::OkStatus();
}

void Job::End(const absl::Status& outcome) {
  for (const auto& [number, rank] : ranks_) {
    *cluster_.outbox.To(rank.peer).mutable_end() = ToProto(outcome);
  }
  if (!routes_) return;
  for (const Assignment& assignment : routes_->assignments()) {
    cluster_.outbox.To(assignment.worker).set_close_job(id_);
  }
}

bool Job::Uses(PeerId worker) const {
  return routes_ && std::ranges::count(routes_->assignments(), worker, &Assignment::worker) > 0;
}

v1::JobStatus Job::Status() const {
  v1::JobStatus status;
  status.set_id(id_);
  status.set_name(name_);
  status.set_state(routes_ && opening_.empty() ? "running" : "joining");
  status.set_world_size(world_size_);
  status.set_ranks(static_cast<int>(ranks_.size()) - left_);
  for (const auto& [number, rank] : ranks_) {
    status.set_steps(std::max(status.steps(), rank.progress.steps()));
    status.set_skipped_steps(std::max(status.skipped_steps(), rank.progress.skipped_steps()));
  }
  if (routes_) {
    status.set_workers(static_cast<int>(routes_->assignments().size()));
    status.set_parameters(routes_->parameters());
    status.set_state_bytes(routes_->state_bytes());
    const auto& led = cluster_.workers.at(routes_->assignments()[0].worker).stats.fusion();
    if (led.contains(id_)) *status.mutable_fusion() = led.at(id_);
  }
  return status;
}

}  // namespace gradweld
