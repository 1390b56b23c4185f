#include "coordinator/jobs/route_book.h"

#include <algorithm>
#include <numeric>

#include "coordinator/fusion/fusion_groups.h"
#include "coordinator/placement/placement.h"

namespace gradweld {

RouteBook::~RouteBook() {
  for (const auto& [id, entry] : entries_) Reserve(entry, -1);
}

absl::Status RouteBook::Seal(PeerId peer, int rank, const v1::RouteSpec& request) {
  absl::StatusOr<RouteSpec> spec = FromProto(request);
  absl::StatusOr<Entry*> entry;
  if (spec.ok() && spec->whole_planes && assignments_.size() > 1) {
    spec = absl::InvalidArgumentError("whole planes need a job with one worker");
  }
  if (!spec.ok()) {
    entry = spec.status();
  } else if (const auto known = by_spec_.find(*spec); known != by_spec_.end()) {
    entry = &entries_.at(known->second);
  } else {
    GW_TRY(CheckExtendsParameters(rank, *spec));
    entry = Create(rank, *std::move(spec));
  }
  if (!entry.ok()) {
    Refuse(peer, entry.status());
    return absl::OkStatus();
  }
  (*entry)->holders.insert(peer);
  if ((*entry)->installing.empty()) Answer(peer, **entry);
  return absl::OkStatus();
}

absl::Status RouteBook::CheckExtendsParameters(int rank, const RouteSpec& spec) const {
  if (parameters_ == 0) return absl::OkStatus();
  const Entry& current = entries_.at(parameters_);
  RouteSpec prefix = spec;
  if (current.installing.empty()) {
    prefix.tensors.resize(std::min(spec.tensors.size(), current.route.spec.tensors.size()));
  }
  const auto difference = DescribeDifference(current.first_rank, current.route.spec, rank, prefix);
  if (!difference) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the ranks' optimizers differ: " + *difference +
      ". Every rank must train the same parameters, in the same order, with the same settings.");
}

absl::StatusOr<RouteBook::Entry*> RouteBook::Create(int rank, RouteSpec spec) {
  Route route = parameters_ != 0 ? entries_.at(parameters_).route : Route();
  const std::vector<FusionGroup> groups =
      SealFusionGroups(spec.tensors, static_cast<int>(route.spec.tensors.size()));
  std::vector<WorkerRoom> rooms;
  std::vector<WorkerRoom> really_free;
  for (const Assignment& assignment : assignments_) {
    const WorkerRecord& worker = cluster_.workers.at(assignment.worker);
    const WorkerRoom& room = rooms.emplace_back(WorkerRoom{assignment.lanes, worker.Room()});
    really_free.push_back(room);
    if (worker.stats.has_device_free_bytes()) {
      const int64_t free = worker.stats.device_free_bytes();
      really_free.back().free_bytes = std::min(room.free_bytes, free - free / 16);
    }
  }
  // What the devices had free is up to a second old, so only a worker may refuse on that ground.
  absl::StatusOr<Placement> placed = Place(spec, groups, really_free);
  GW_ASSIGN(Placement placement, placed.ok() ? std::move(placed) : Place(spec, groups, rooms));

  route.base = std::exchange(route.id, ++last_id_);
  route.spec = std::move(spec);
  route.shards.resize(placement.shards.size());
  for (size_t lane = 0; lane < route.shards.size(); ++lane) {
    std::ranges::copy(placement.shards[lane], std::back_inserter(route.shards[lane]));
  }
  parameters_ = route.id;
  by_spec_[route.spec] = route.id;
  Entry& entry = entries_[route.id];
  entry = {.route = std::move(route), .first_rank = rank, .added_bytes = placement.state_bytes};
  Reserve(entry, 1);

  Install(entry);
  v1::ClusterCounters& counters = cluster_.counters;
  counters.set_routes_sealed(counters.routes_sealed() + 1);
  counters.set_fusion_groups_sealed(counters.fusion_groups_sealed() + std::ssize(groups));
  return &entry;
}

void RouteBook::Install(Entry& entry) {
  const auto pool_of = [&](size_t i) {
    return cluster_.workers.at(assignments_[i].worker).info.memory_pool();
  };
  std::map<std::string, int64_t> pools;
  for (size_t i = 0; i < assignments_.size(); ++i) pools[pool_of(i)] += entry.added_bytes[i];
  const v1::Route proto = ToProto(entry.route);
  for (size_t i = 0; i < assignments_.size(); ++i) {
    v1::InstallRoute& install = *cluster_.outbox.To(assignments_[i].worker).mutable_install_route();
    install.set_job(job_);
    *install.mutable_route() = proto;
    if (!pool_of(i).empty()) install.set_neighbours_bytes(pools[pool_of(i)] - entry.added_bytes[i]);
    entry.installing.insert(assignments_[i].worker);
  }
}

void RouteBook::Installed(PeerId worker, RouteId route, const absl::Status& outcome) {
  const auto found = entries_.find(route);
  if (found == entries_.end() || found->second.installing.erase(worker) == 0) return;
  Entry& entry = found->second;
  if (!outcome.ok()) {
    for (const PeerId peer : entry.holders) Refuse(peer, outcome);
    if (route == parameters_) parameters_ = entry.route.base;
    Drop(route);
  } else if (entry.installing.empty()) {
    for (const PeerId peer : entry.holders) Answer(peer, entry);
  }
}

void RouteBook::Drop(RouteId route) {
  for (const Assignment& assignment : assignments_) {
    v1::DropRoute& drop = *cluster_.outbox.To(assignment.worker).mutable_drop_route();
    drop.set_job(job_);
    drop.set_route(route);
  }
  const Entry& entry = entries_.at(route);
  Reserve(entry, -1);
  by_spec_.erase(entry.route.spec);
  entries_.erase(route);
}

void RouteBook::Reserve(const Entry& entry, int sign) {
  for (size_t i = 0; i < assignments_.size(); ++i) {
    cluster_.workers.at(assignments_[i].worker).reserved_bytes += sign * entry.added_bytes[i];
  }
}

void RouteBook::Answer(PeerId peer, const Entry& entry) {
  *cluster_.outbox.To(peer).mutable_sealed()->mutable_route() = ToProto(entry.route);
}

void RouteBook::Refuse(PeerId peer, const absl::Status& error) {
  *cluster_.outbox.To(peer).mutable_sealed()->mutable_error() = ToProto(error);
}

int64_t RouteBook::parameters() const {
  if (parameters_ == 0) return 0;
  int64_t count = 0;
  for (const TensorSpec& tensor : entries_.at(parameters_).route.spec.tensors) {
    count += tensor.count();
  }
  return count;
}

int64_t RouteBook::state_bytes() const {
  int64_t bytes = 0;
  for (const auto& [id, entry] : entries_) {
    bytes = std::accumulate(entry.added_bytes.begin(), entry.added_bytes.end(), bytes);
  }
  return bytes;
}

}  // namespace gradweld
