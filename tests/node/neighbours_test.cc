#include "node/neighbours.h"

#include "tests/support.h"

namespace gradweld {
namespace {

const std::vector<int> kEight = {0, 1, 2, 3, 4, 5, 6, 7};

TEST(Neighbours, RanksOnTheSameCoresDivideThem) {
  const std::vector<Whereabouts> ranks = {
      {"a", kEight}, {"a", kEight}, {"a", kEight}, {"b", kEight}};
  EXPECT_EQ(ShareOf(ranks, 1, std::nullopt).threads, 2);
  EXPECT_EQ(ShareOf(ranks, 1, std::nullopt).local_ranks, 3);
  EXPECT_EQ(ShareOf(ranks, 3, std::nullopt).threads, 8);
  EXPECT_EQ(ShareOf(ranks, 1, std::nullopt).homes, std::vector({2, 3}));
  EXPECT_TRUE(ShareOf(ranks, 3, std::nullopt).homes.empty());
}

TEST(Neighbours, PinnedRanksKeepTheirOwnCoresWithinTheQuota) {
  const std::vector<Whereabouts> ranks = {
      Whereabouts::Parse(Whereabouts{"a b", {0, 1, 2}}.ToString()), {"a b", {3}}};
  EXPECT_EQ(ShareOf(ranks, 0, std::nullopt).threads, 3);
  EXPECT_EQ(ShareOf(ranks, 0, 4).threads, 2);
  EXPECT_FALSE(ShareOf(ranks, 1, 4).oversubscribed);
  EXPECT_TRUE(ShareOf(ranks, 1, 1).oversubscribed);
  EXPECT_EQ(ShareOf(ranks, 1, 1).threads, 1);
}

}  // namespace
}  // namespace gradweld
