#include "worker/engine/hosted_job.h"

#include "common/access/token.h"
#include "common/core/text.h"

namespace gradweld {

absl::StatusOr<std::unique_ptr<HostedJob>> HostedJob::Create(Options options,
                                                             const Streams& streams,
                                                             Assignments& table,
                                                             Counters& counters) {
  std::unique_ptr<HostedJob> job(new HostedJob(std::move(options)));
  const Options& settled = job->options_;
  GW_ASSIGN(job->allocator_, Device::Open(settled.device));
  for (int lane = 0; lane < settled.lanes; ++lane) {
    Assignments::Request request{.name = absl::StrCat(settled.id, "/", settled.first_lane + lane),
                                 .family = settled.id};
    GW_ASSIGN(auto bench, Workbench::Create(settled.device, table, std::move(request), counters));
    Lane::Hooks hooks{
        .find_route = [job = job.get(), lane](RouteId id) { return job->Find(id, lane); },
        .fail_job = settled.fail_job};
    job->lanes_.push_back(std::make_unique<Lane>(settled.first_lane + lane,
                                                 settled.topology.ranks(), streams,
                                                 std::move(bench), std::move(hooks)));
    Stream& home = job->lanes_.back()->home();
    GW_ASSIGN(auto device, Device::Open(settled.topology.on_gpus ? settled.device : DeviceId()));
    GW_TRY(device->StepAside());
    Relay& relay = *job->relays_.emplace_back(std::make_unique<Relay>(
        settled.first_lane + lane, job->collective_routes_, std::move(device),
        job->lanes_.back()->seat(), counters, settled.fail_job));
    job->tasks_.Spawn(home, relay.Run(home));
  }
  if (settled.first_lane == 0) {
    job->lead_ = std::make_unique<Lead>(job->collective_routes_, settled.fusion_strategy, counters,
                                        settled.fail_job);
    Stream& home = job->lanes_[0]->home();
    job->tasks_.Spawn(home, job->lead_->KeepTime(home));
  }
  return job;
}

absl::Status HostedJob::Accept(const LinkRequest& request, const LinkHost::MakeLink& make) {
  if (!SecretsMatch({request.key.data(), request.key.size()}, options_.key)) {
    return LinkHost::NoSuchJob();
  }
  const int64_t lane = int64_t{request.lane} - options_.first_lane;
  const bool offered = request.channel == Channel::kSteps || request.channel == Channel::kBulk ||
                       (request.channel == Channel::kControl && request.lane == 0);
  const absl::MutexLock lock(&mutex_);
  if (lane < 0 || lane >= std::ssize(lanes_) || request.rank < 0 ||
      request.rank >= options_.topology.ranks() || !offered ||
      connected_.contains({request.channel, lane, request.rank})) {
    return absl::InvalidArgumentError(
        absl::StrCat("lane ", request.lane, " has no place for rank ", request.rank));
  }
  Stream& stream = lanes_[lane]->home();
  GW_ASSIGN(std::unique_ptr<Link> link, make(stream));
  connected_.emplace(request.channel, lane, request.rank);
  const auto serve = [&](auto& server) {
    tasks_.Spawn(stream, server->Serve(request.rank, std::move(link)));
  };
  if (request.channel == Channel::kSteps) lanes_[lane]->Spawn(request.rank, std::move(link));
  if (request.channel == Channel::kBulk) serve(relays_[lane]);
  if (request.channel == Channel::kControl) serve(lead_);
  return absl::OkStatus();
}

absl::Status HostedJob::Install(Route route, int64_t neighbours_bytes) {
  const auto shared = std::make_shared<const Route>(std::move(route));
  DType widest = DType::kFloat16;
  for (const TensorSpec& tensor : shared->spec.tensors) {
    widest = std::max(widest, tensor.dtype, [](DType a, DType b) { return SizeOf(a) < SizeOf(b); });
  }
  const Installed base = Find(shared->base);
  RouteSpec planes_alone;
  if (shared->spec.whole_planes) planes_alone.tensors = shared->spec.tensors;
  Shard whole;
  for (const TensorSpec& tensor : planes_alone.tensors) {
    whole.push_back({static_cast<int>(whole.size()), 0, tensor.count()});
  }

  std::vector<LaneRoute> parts;
  int64_t needed = neighbours_bytes + base.whole.BytesToExtend(planes_alone, whole);
  for (int lane = 0; lane < std::ssize(lanes_); ++lane) {
    LaneRoute& part = parts.emplace_back(base.lanes.empty() ? LaneRoute() : *base.lanes[lane]);
    part.route = shared;
    part.lane = options_.first_lane + lane;
    part.widest_element = SizeOf(PrecisionOf(widest));
    part.widest_weight = SizeOf(widest);
    needed += part.store.BytesToExtend(part.spec(), part.shard());
  }
  GW_TRY(CheckRoom(needed));

  Installed installed;
  GW_ASSIGN(installed.whole, base.whole.Extend(planes_alone, whole, lanes_[0]->seat().memory()));
  for (LaneRoute& part : parts) {
    Arena::Account& memory = lanes_[installed.lanes.size()]->seat().memory();
    GW_ASSIGN(part.store, part.store.Extend(part.spec(), part.shard(), memory, &installed.whole));
    if (const int64_t size = ScratchBytes(part); size > part.scratch.size()) {
      GW_ASSIGN(part.scratch, memory.Allocate(size));
    }
    installed.lanes.push_back(std::make_shared<const LaneRoute>(std::move(part)));
  }
  const absl::MutexLock lock(&mutex_);
  routes_[shared->id] = std::move(installed);
  return absl::OkStatus();
}

absl::Status HostedJob::CheckRoom(int64_t needed) const {
  if (needed == 0) return absl::OkStatus();
  GW_ASSIGN(const MemoryInfo memory, allocator_->Memory());
  if (needed <= memory.free) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the optimizer state on its host needs ", FormatExactBytes(needed), " but ",
                   options_.device.ToString(), " has ", FormatExactBytes(memory.free), " free"));
}

// A small budget only makes the chunks smaller.
int64_t HostedJob::ScratchBytes(const LaneRoute& part) const {
  if (options_.topology.ranks() == 1 && !part.spec().keeps_sum) return 0;
  int64_t elements = 0;
  for (const Slice& slice : part.shard()) elements += RoundUp(slice.count, kPaddingElements);
  if (elements == 0) return 0;
  const Arena& arena = lanes_[0]->seat().memory().arena();
  const int64_t wanted = options_.device.kind == DeviceId::kCpu ? 2 << 20 : 16 << 20;
  return RoundUp(
      std::min({wanted, elements * part.widest_element, arena.budget() / arena.pools() / 128 + 1}),
      kBlockElements * part.widest_element);
}

void HostedJob::Drop(RouteId route) {
  const absl::MutexLock lock(&mutex_);
  routes_.erase(route);
}

std::shared_ptr<const LaneRoute> HostedJob::Find(RouteId route, int lane) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto found = routes_.find(route);
  return found == routes_.end() ? nullptr : found->second.lanes[lane];
}

HostedJob::Installed HostedJob::Find(RouteId route) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto found = routes_.find(route);
  return found == routes_.end() ? Installed() : found->second;
}

absl::StatusOr<std::vector<LentState>> HostedJob::Lend(RouteId route) const {
  const Installed installed = Find(route);
  if (installed.lanes.empty() || !installed.lanes[0]->spec().whole_planes) {
    return absl::FailedPreconditionError("this job's state cannot be lent");
  }
  const std::vector<TensorSpec>& tensors = installed.lanes[0]->spec().tensors;
  std::vector<LentState> lent(tensors.size());
  for (const auto& part : installed.lanes) {
    for (int i = 0; i < std::ssize(part->shard()); ++i) {
      const int t = part->shard()[i].tensor;
      if (part->shard()[i].begin != 0) continue;
      lent[t] = {installed.whole.Lend(t, tensors[t].count()).planes, part->store.Lend(i, 0).steps};
    }
  }
  return lent;
}

// The largest Route's state includes that of all the others.
int64_t HostedJob::state_bytes() const {
  const absl::ReaderMutexLock lock(&mutex_);
  int64_t largest = 0;
  for (const auto& [id, installed] : routes_) {
    int64_t bytes = installed.whole.bytes();
    for (const auto& part : installed.lanes) bytes += part->store.bytes();
    largest = std::max(largest, bytes);
  }
  return largest;
}

}  // namespace gradweld
