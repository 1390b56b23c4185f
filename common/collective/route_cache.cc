#include "common/collective/route_cache.h"

#include "common/core/archive.h"

namespace gradweld {

absl::StatusOr<RouteCache::Found> RouteCache::Find(const std::string& key) {
  const absl::MutexLock lock(&mutex_);
  if (const auto young = young_.find(key); young != young_.end()) return Found{young->second, true};
  Found found;
  if (auto old = old_.extract(key)) {
    found = {std::move(old.mapped()), true};
  } else {
    std::vector<RouteItem> items;
    if (!Decode(key, &items)) return absl::DataLossError("it named a malformed route");
    GW_ASSIGN(CollectiveRoute route, CollectiveRoute::Build(std::move(items), topology_));
    found.route = std::make_shared<const CollectiveRoute>(std::move(route));
  }
  if (young_bytes_ > budget_bytes_ / 2) {
    old_ = std::exchange(young_, {});
    young_bytes_ = 0;
  }
  young_bytes_ += std::ssize(key) + found.route->Footprint();
  young_.emplace(key, found.route);
  return found;
}

}  // namespace gradweld
