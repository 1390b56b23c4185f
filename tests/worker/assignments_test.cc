#include "worker/streams/assignments.h"

#include "tests/support.h"

namespace gradweld {
namespace {

using testing::ElementsAre;

constexpr int64_t kUnit = 1 << 20;

class AssignmentsTest : public testing::Test {
 protected:
  static std::shared_ptr<Arena> MakeArena() {
    return Arena::Shared(Arena::Backing::Of(Must(Device::Open({}))), 1000 * kUnit, 4);
  }

  // Round robin puts the operations on streams 0, 1, 2, 3, 0 and so on.
  void Add(const std::vector<int64_t>& units, uint64_t family = 0) {
    for (const int64_t size : units) {
      seats_.push_back(table_.Assign({std::to_string(seats_.size()), family}));
      memory_.push_back(Must(seats_.back()->memory().Allocate(size * kUnit)));
    }
  }

  std::vector<int64_t> Loads() const {
    std::vector<int64_t> loads;
    for (const PoolStats& pool : table_.memory().Stats()) {
      loads.push_back(pool.allocated_bytes / kUnit);
    }
    return loads;
  }

  Assignments table_{MakeArena(), MakeArena(), StreamPolicy::kRoundRobin};
  std::vector<std::unique_ptr<Assignments::Seat>> seats_;
  std::vector<Buffer> memory_;
};

TEST_F(AssignmentsTest, EmptyIsBalanced) {
  EXPECT_TRUE(table_.IsBalanced(0));
  EXPECT_EQ(table_.Balance(), 0);
}

TEST_F(AssignmentsTest, BalancingMovesOnlyAsManyAsNeeded) {
  Add({10, 0, 10, 10, 8, 0, 0, 0, 1, 2, 0, 0, 1});
  EXPECT_THAT(Loads(), ElementsAre(20, 2, 10, 10));
  EXPECT_EQ(table_.LeastLoaded(), 1);
  EXPECT_FALSE(table_.IsBalanced());
  EXPECT_EQ(table_.Balance(), 1);
  EXPECT_TRUE(table_.IsBalanced(0.15));
  EXPECT_EQ(table_.Balance(), 0);
}

TEST_F(AssignmentsTest, LoadsWithinATenthAreLeftAlone) {
  Add({100, 92, 100, 100, 4, 0, 0, 0, 4});
  EXPECT_EQ(table_.Balance(), 0);
  EXPECT_TRUE(table_.IsBalanced());
  EXPECT_FALSE(table_.IsBalanced(0.05));
}

TEST_F(AssignmentsTest, NothingMovesThatIsPinnedOrWouldNotHelp) {
  Add({5, 0, 0, 0, 5});
  Must(table_.Pin("0", 0));
  Must(table_.Pin("4", 0));
  EXPECT_EQ(table_.Balance(), 0);
  Must(table_.Pin("4", 2));
  Must(table_.Unassign("4"));
  EXPECT_FALSE(Must(table_.Find("4")).has_value());
  EXPECT_EQ(seats_[4]->stream(), 1);
  EXPECT_THAT(Loads(), ElementsAre(5, 5, 0, 0));
  EXPECT_EQ(table_.Balance(), 0);
}

TEST_F(AssignmentsTest, AFamilyIsSpreadOutAndTakesOneTurn) {
  Add({1, 2, 3, 4}, 1);
  Add({10, 20, 30, 40}, 2);
  EXPECT_THAT(Loads(), ElementsAre(41, 12, 23, 34));
  EXPECT_THAT(table_.Pin("0", 4), FailsWith(absl::StatusCode::kInvalidArgument, "0 to 3"));
  EXPECT_THAT(table_.Pin("9", 0), FailsWith(absl::StatusCode::kNotFound, "'9'"));
  seats_.clear();
  EXPECT_TRUE(table_.List().empty());
}

}  // namespace
}  // namespace gradweld
