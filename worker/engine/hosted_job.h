#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/transport/listener.h"
#include "worker/collectives/lead.h"
#include "worker/collectives/relay.h"
#include "worker/engine/lane.h"

namespace gradweld {

// One job on one worker: its lanes, its Routes and their state. Thread-safe. Destroying it stops
// the lanes and frees everything.
class HostedJob {
 public:
  struct Options {
    JobId id = 0;
    std::string key;
    Topology topology;
    std::string fusion_strategy;
    int first_lane = 0;
    int lanes = 0;
    DeviceId device;
    std::function<void(const absl::Status&)> fail_job;
  };

  static absl::StatusOr<std::unique_ptr<HostedJob>> Create(Options options, const Streams& streams,
                                                           Assignments& table, Counters& counters);

  absl::Status Accept(const LinkRequest& request, const LinkHost::MakeLink& make);

  // Allocates the Route's state, unless the device lacks the memory for that and for what
  // other workers are about to take of it.
  absl::Status Install(Route route, int64_t neighbours_bytes);
  void Drop(RouteId route);

  // For each tensor of a Route with whole planes.
  absl::StatusOr<std::vector<LentState>> Lend(RouteId route) const;

  int64_t state_bytes() const;
  // Null unless this worker has lane 0.
  const Lead* lead() const { return lead_.get(); }

 private:
  struct Installed {
    std::vector<std::shared_ptr<const LaneRoute>> lanes;
    ShardStore whole;  // See ShardStore::Extend.
  };

  explicit HostedJob(Options options)
      : options_(std::move(options)), collective_routes_(options_.topology) {}
  std::shared_ptr<const LaneRoute> Find(RouteId route, int lane) const;
  Installed Find(RouteId route) const;
  int64_t ScratchBytes(const LaneRoute& part) const;
  absl::Status CheckRoom(int64_t needed) const;

  const Options options_;
  std::unique_ptr<Device> allocator_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  RouteCache collective_routes_;
  std::vector<std::unique_ptr<Relay>> relays_;  // For each lane.
  std::unique_ptr<Lead> lead_;

  mutable absl::Mutex mutex_;
  std::map<RouteId, Installed> routes_ ABSL_GUARDED_BY(mutex_);
  std::set<std::tuple<Channel, int, int>> connected_ ABSL_GUARDED_BY(mutex_);  // Lane and rank.

  TaskGroup tasks_;  // Last, so that it is cancelled first.
};

}  // namespace gradweld
