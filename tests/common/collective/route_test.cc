#include "common/collective/route_cache.h"
#include "common/core/archive.h"
#include "tests/support.h"

namespace gradweld {
namespace {

std::string KeyOf(Collective collective, int64_t bytes) {
  return Encode(
      std::vector<RouteItem>{{{.collective = collective, .runs = {{DType::kFloat32, bytes}}}}});
}

// Each rank has a worker in its process.
Topology Embedded(std::vector<int> host_of_rank) {
  Topology topology{std::move(host_of_rank)};
  for (int rank = 0; rank < topology.ranks(); ++rank) {
    topology.workers.push_back({topology.host_of_rank[rank], rank, 2 * rank, 2});
  }
  return topology;
}

int64_t BytesLeavingHostZero(Collective collective, int64_t bytes) {
  RouteCache cache(Embedded({0, 0, 0, 0, 1, 1, 1, 1}));
  const Topology& topology = cache.topology();
  const auto route = Must(cache.Find(KeyOf(collective, bytes))).route;
  int64_t total = 0;
  for (const Leg& leg : route->legs) {
    const bool worker_there = topology.workers[leg.worker].host == 0;
    for (const End& end : worker_there ? leg.sinks : leg.sources) {
      if ((topology.host_of_rank[end.rank] == 0) != worker_there)
        total += leg.count * leg.Width(end);
    }
  }
  return total;
}

TEST(CollectiveRoute, RanksThatShareAHostSendOneSumAndReceiveOneCopy) {
  EXPECT_EQ(BytesLeavingHostZero(Collective::kAllReduce, 8 << 20), 8 << 20);
  EXPECT_EQ(BytesLeavingHostZero(Collective::kBroadcast, 8 << 20), 8 << 20);
  EXPECT_EQ(BytesLeavingHostZero(Collective::kAllGather, 1 << 20), 4 << 20);
  EXPECT_EQ(BytesLeavingHostZero(Collective::kReduceScatter, 1 << 20), 4 << 20);
}

TEST(RouteCache, KeepsWhatIsInUseAndDropsTheRest) {
  RouteCache cache(Embedded({0, 0}), /*budget_bytes=*/64 << 10);
  const std::string steady = KeyOf(Collective::kAllReduce, 4);
  EXPECT_FALSE(Must(cache.Find(steady)).hit);
  const std::weak_ptr once = Must(cache.Find(KeyOf(Collective::kAllGather, 4))).route;
  for (int64_t count = 2; count < 1000; ++count) {
    EXPECT_FALSE(Must(cache.Find(KeyOf(Collective::kAllReduce, 4 * count))).hit);
    EXPECT_TRUE(Must(cache.Find(steady)).hit);
  }
  EXPECT_TRUE(once.expired());
}

TEST(RouteCache, RefusesKeysThatDoNotFitTheJob) {
  RouteCache cache(Embedded({0, 0}));
  const auto key = [](RouteItem item) { return Encode(std::vector{std::move(item)}); };
  for (const std::string& bad :
       {std::string("text"), KeyOf(Collective::kAllReduce, 3), KeyOf(Collective::kAllReduce, -4),
        KeyOf(Collective::kAllReduce, int64_t{1} << 40), key({{.root = 2}}), key({{}, 1, 1}),
        key({{.collective = Collective::kAllToAll, .runs = {{}}, .splits = {1, 1}}})}) {
    EXPECT_TRUE(absl::IsDataLoss(cache.Find(bad).status()));
  }
}

}  // namespace
}  // namespace gradweld
