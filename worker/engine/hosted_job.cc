#include "worker/engine/hosted_job.h"

#include "common/access/token.h"
#include "common/core/text.h"

namespace gradweld {

absl::StatusOr<std::unique_ptr<HostedJob>> HostedJob::Create(Options options, Counters& counters) {
  std::unique_ptr<HostedJob> job(new HostedJob(std::move(options)));
  const Options& settled = job->options_;
  GW_ASSIGN(job->allocator_, Device::Open(settled.device));
  for (int lane = 0; lane < std::ssize(settled.streams); ++lane) {
    GW_ASSIGN(auto bench, Workbench::Create(settled.device, counters));
    Lane::Hooks hooks{
        .find_route = [job = job.get(), lane](RouteId id) { return job->Find(id, lane); },
        .fail_job = settled.fail_job};
    job->lanes_.push_back(std::make_unique<Lane>(
        settled.first_lane + lane, settled.topology.ranks(), std::move(bench), std::move(hooks)));
    Relay& relay = *job->relays_.emplace_back(std::make_unique<Relay>(
        settled.first_lane + lane, job->collective_routes_, counters, settled.fail_job));
    job->tasks_.Spawn(*settled.streams[lane], relay.Run(*settled.streams[lane]));
  }
  if (settled.first_lane == 0) {
    job->lead_ = std::make_unique<Lead>(job->collective_routes_, settled.fusion_strategy, counters,
                                        settled.fail_job);
    job->tasks_.Spawn(*settled.streams[0], job->lead_->KeepTime(*settled.streams[0]));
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
  Stream& stream = *options_.streams[lane];
  GW_ASSIGN(std::unique_ptr<Link> link, make(stream));
  connected_.emplace(request.channel, lane, request.rank);
  const auto serve = [&](auto& server) {
    tasks_.Spawn(stream, server->Serve(request.rank, std::move(link)));
  };
  if (request.channel == Channel::kSteps) serve(lanes_[lane]);
  if (request.channel == Channel::kBulk) serve(relays_[lane]);
  if (request.channel == Channel::kControl) serve(lead_);
  return absl::OkStatus();
}

absl::Status HostedJob::Install(Route route, int64_t neighbours_bytes) {
  const auto shared = std::make_shared<const Route>(std::move(route));
  int64_t widest = sizeof(float);
  for (int t = 0; t < std::ssize(shared->spec.tensors); ++t) {
    widest = std::max(widest, shared->spec.PlaneElementBytes(t));
  }
  std::vector<LaneRoute> parts;
  int64_t needed = neighbours_bytes;
  for (int lane = 0; lane < std::ssize(lanes_); ++lane) {
    const std::shared_ptr<const LaneRoute> base = Find(shared->base, lane);
    const LaneRoute& part = parts.emplace_back(
        LaneRoute{shared, options_.first_lane + lane, base ? base->store : ShardStore(), widest});
    needed += part.store.BytesToExtend(part.spec(), part.shard());
  }
  if (needed > 0) {
    GW_ASSIGN(const MemoryInfo memory, allocator_->Memory());
    if (needed > memory.free) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the optimizer state on its host needs ", FormatExactBytes(needed), " but ",
          options_.device.ToString(), " has ", FormatExactBytes(memory.free), " free"));
    }
  }
  LaneRoutes installed;
  for (LaneRoute& part : parts) {
    GW_ASSIGN(part.store, part.store.Extend(part.spec(), part.shard(), *allocator_));
    installed.push_back(std::make_shared<const LaneRoute>(std::move(part)));
  }
  const absl::MutexLock lock(&mutex_);
  routes_[shared->id] = std::move(installed);
  return absl::OkStatus();
}

void HostedJob::Drop(RouteId route) {
  const absl::MutexLock lock(&mutex_);
  routes_.erase(route);
}

std::shared_ptr<const LaneRoute> HostedJob::Find(RouteId route, int lane) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto found = routes_.find(route);
  return found == routes_.end() ? nullptr : found->second[lane];
}

// The largest Route's state includes that of all the others.
int64_t HostedJob::state_bytes() const {
  const absl::ReaderMutexLock lock(&mutex_);
  int64_t largest = 0;
  for (const auto& [id, parts] : routes_) {
    int64_t bytes = 0;
    for (const auto& part : parts) bytes += part->store.bytes();
    largest = std::max(largest, bytes);
  }
  return largest;
}

}  // namespace gradweld
