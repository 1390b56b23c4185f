#include "coordinator/placement/placement.h"

#include <random>

#include "tests/support.h"

namespace gradweld {
namespace {

using testing::ElementsAre;

constexpr int64_t kPlenty = int64_t{1} << 50;

RouteSpec AdamOver(const std::vector<int64_t>& counts) {
  RouteSpec spec{.rule = Rule::kAdam};
  for (const int64_t count : counts) spec.tensors.push_back({.shape = {count}, .moments = 2});
  return spec;
}

absl::StatusOr<Placement> PlaceAll(const RouteSpec& spec, const std::vector<WorkerRoom>& workers) {
  return Place(spec, SealFusionGroups(spec.tensors, 0), workers);
}

int64_t ElementsIn(const Shard& shard) {
  int64_t count = 0;
  for (const Slice& slice : shard) count += slice.count;
  return count;
}

TEST(FusionGroups, AreSealedBeforeTheyOverflow) {
  const RouteSpec spec = AdamOver({9, 10, 10, 6, 100, 1, 1, 1, 1});
  EXPECT_THAT(SealFusionGroups(spec.tensors, 1, {.max_bytes = 100, .max_tensors = 3}),
              ElementsAre(FusionGroup{1, 3}, FusionGroup{3, 4}, FusionGroup{4, 5},
                          FusionGroup{5, 8}, FusionGroup{8, 9}));
}

TEST(Placement, GivesEveryElementOneOwnerInWholeBlocks) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int64_t> counts(random() % 150);
    for (int64_t& count : counts) count = static_cast<int64_t>(random() % (1U << random() % 24));
    std::vector<WorkerRoom> workers(1 + random() % 4);
    for (WorkerRoom& worker : workers) worker = {1 + static_cast<int>(random() % 5), kPlenty};

    std::vector<int64_t> covered(counts.size());
    for (const Shard& shard : Must(PlaceAll(AdamOver(counts), workers)).shards) {
      for (const Slice& slice : shard) {
        ASSERT_EQ(slice.begin, covered[slice.tensor]);
        ASSERT_EQ(slice.begin % kBlockElements, 0);
        ASSERT_EQ(slice.count > 0, counts[slice.tensor] > 0);
        covered[slice.tensor] += slice.count;
      }
    }
    ASSERT_EQ(covered, counts);
  }
}

TEST(Placement, SpreadsOneHugeTensorEvenlyOverLanes) {
  const Placement placement =
      Must(PlaceAll(AdamOver({int64_t{5} << 31}), {{2, kPlenty}, {3, kPlenty}}));
  for (const Shard& shard : placement.shards) {
    EXPECT_LE(std::abs(ElementsIn(shard) - (int64_t{1} << 31)), 5 * kBlockElements);
  }
}

TEST(Placement, ASmallJobUsesOneLaneOfEachWorker) {
  const Placement placement = Must(PlaceAll(AdamOver({4096, 4096}), {{4, kPlenty}, {4, kPlenty}}));
  for (int lane = 0; lane < 8; ++lane) {
    EXPECT_EQ(ElementsIn(placement.shards[lane]), lane % 4 == 0 ? 4096 : 0);
  }
}

TEST(Placement, AWorkerThatIsShortOfMemoryGetsLess) {
  const Placement placement =
      Must(PlaceAll(AdamOver({10 << 20}), {{4, 10 << 20}, {4, 0}, {1, 75 << 20}}));
  EXPECT_LE(placement.state_bytes[0], 10 << 20);
  EXPECT_EQ(placement.state_bytes[1], 0);
  EXPECT_EQ(placement.state_bytes[0] + placement.state_bytes[2], 80 << 20);
}

TEST(Placement, CountsMasterCopyAndSumAndSaysWhatIsMissing) {
  RouteSpec spec = AdamOver({1024});
  spec.keeps_sum = true;
  spec.tensors[0].dtype = DType::kBFloat16;
  EXPECT_THAT(PlaceAll(spec, {{1, 1000}, {1, 24}}).status(),
              FailsWith(absl::StatusCode::kResourceExhausted,
                        "needs 16384 bytes (16.0 KiB) but the workers have 1024 bytes"));
}

}  // namespace
}  // namespace gradweld
