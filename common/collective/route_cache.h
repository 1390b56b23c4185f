#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/collective/collective_route.h"

namespace gradweld {

// The Routes that were used last, by key. A key is the encoding of a Route's items, so a Route is
// never sent: whoever lacks it builds it. Thread-safe.
class RouteCache {
 public:
  struct Found {
    std::shared_ptr<const CollectiveRoute> route;
    bool hit = false;
  };

  explicit RouteCache(Topology topology, int64_t budget_bytes = 8 << 20)
      : topology_(std::move(topology)), budget_bytes_(budget_bytes) {}

  absl::StatusOr<Found> Find(const std::string& key);
  const Topology& topology() const { return topology_; }

 private:
  using Generation = absl::flat_hash_map<std::string, std::shared_ptr<const CollectiveRoute>>;

  const Topology topology_;
  const int64_t budget_bytes_;

  // When the young have used half of the budget they replace the old.
  absl::Mutex mutex_;
  Generation young_ ABSL_GUARDED_BY(mutex_);
  Generation old_ ABSL_GUARDED_BY(mutex_);
  int64_t young_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradweld
