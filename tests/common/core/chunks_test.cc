#include "common/core/chunks.h"

#include "tests/support.h"

namespace gradweld {
namespace {

TEST(Chunks, CoverActiveSlicesOnceInWholeBlocksWithinTheLimit) {
  const Shard shard = {{0, 0, 5},
                       {1, kBlockElements, 3 * kBlockElements + 7},
                       {2, 0, 900},
                       {3, 0, 33},
                       {4, 0, kBlockElements},
                       {5, 0, 1}};
  const std::vector<uint8_t> active = {1, 1, 0, 1, 1, 1};
  for (const int64_t limit :
       {kBlockElements, kBlockElements + 100, 3 * kBlockElements, int64_t{1} << 60}) {
    Shard covered;
    for (Chunks chunks(shard, active, limit); chunks.Next();) {
      int64_t padded = 0;
      for (const Part& part : chunks.parts()) {
        EXPECT_EQ(part.begin % kBlockElements, 0);
        EXPECT_EQ(part.tensor, shard[part.slice].tensor);
        padded += RoundUp(part.count, kPaddingElements);
        if (covered.empty() || covered.back().tensor != part.tensor) {
          covered.push_back({part.tensor, part.begin, 0});
        }
        EXPECT_EQ(covered.back().begin + covered.back().count, part.begin);
        covered.back().count += part.count;
      }
      EXPECT_LE(padded, limit);
    }
    EXPECT_EQ(covered, (Shard{shard[0], shard[1], shard[3], shard[4], shard[5]})) << limit;
  }
}

TEST(Chunks, CountPastThirtyTwoBits) {
  const Shard shard = {{0, int64_t{1} << 33, (int64_t{1} << 32) + 5}};
  const std::vector<uint8_t> active = {1};
  Chunks chunks(shard, active, int64_t{1} << 32);
  ASSERT_TRUE(chunks.Next() && chunks.Next());
  EXPECT_EQ(chunks.parts()[0].begin, int64_t{3} << 32);
  EXPECT_EQ(chunks.parts()[0].count, 5);
  EXPECT_FALSE(chunks.Next());
}

}  // namespace
}  // namespace gradweld
