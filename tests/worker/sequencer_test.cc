#include "worker/collectives/sequencer.h"

#include "tests/support.h"

namespace gradweld {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Tokens = std::vector<uint64_t>;

constexpr int64_t kSlice = 8 << 20;

class SequencerTest : public testing::Test {
 protected:
  static Submission Of(uint64_t token, int64_t bytes, int32_t priority = 0, bool waited = false) {
    return {
        .token = token,
        .name = std::to_string(token),
        .priority = priority,
        .timeout_seconds = 100,
        .signature = {.collective = Collective::kAllReduce, .tensors = {{DType::kUInt8, {bytes}}}},
        .waited = waited};
  }

  void Say(int rank, Upward message) { Must(sequencer_.Received(rank, std::move(message), now_)); }
  void AllSay(const Upward& message) {
    for (const int rank : {0, 1}) Say(rank, message);
  }

  void Request(const std::string& json) {
    v1::FusionRequest request;
    Must(FromJson(json, &request));
    Say(1, {.requests = {request.SerializeAsString()}});
  }

  void Pass(absl::Duration time) {
    now_ += time;
    if (sequencer_.NextDeadline() <= now_) Must(sequencer_.Tick(now_));
  }

  Downward Mail() { return sequencer_.HasMail(0) ? sequencer_.TakeMail(0) : Downward(); }

  // The tokens of each new Order, all of which then take `time` to finish.
  std::vector<Tokens> Orders(absl::Duration time = {}) {
    std::vector<Tokens> tokens;
    Upward finished;
    for (const Order& order : Mail().orders) {
      tokens.push_back(order.tokens);
      finished.finished.push_back(order.id);
    }
    now_ += time;
    AllSay(finished);
    return tokens;
  }

  absl::Time now_ = absl::UnixEpoch();
  RouteCache routes_{{.host_of_rank = {0, 0}, .workers = {{}}}};
  Sequencer sequencer_{routes_, ""};
};

TEST_F(SequencerTest, TimeSealsWhenTheFirstOperationHasWaitedLongEnough) {
  Request(R"({"policy": {"strategy": "time"}})");
  AllSay({{Of(1, 1000)}});
  Pass(absl::Milliseconds(9));
  AllSay({{Of(2, 1000)}});
  EXPECT_THAT(Orders(), IsEmpty());
  Pass(absl::Milliseconds(1));
  EXPECT_THAT(Orders(), ElementsAre(Tokens{1, 2}));
  EXPECT_EQ(sequencer_.NextDeadline(), absl::InfiniteFuture());
}

TEST_F(SequencerTest, AWaitingRankGetsItsResultUnderEveryStrategyWithOverlapOff) {
  uint64_t token = 0;
  for (const std::string strategy : {"none", "size", "count", "time", "adaptive"}) {
    Request(R"({"policy": {"overlap": false, "strategy": ")" + strategy + R"("}})");
    AllSay({{Of(++token, 1000)}});
    Pass(absl::Seconds(1));
    EXPECT_THAT(Orders(), IsEmpty()) << strategy;
    Say(1, {.waited = {token}});
    EXPECT_THAT(Orders(), ElementsAre(Tokens{token})) << strategy;
  }
}

TEST_F(SequencerTest, AFlushAlsoSendsWhatBecomesReadyLater) {
  Say(1, {{Of(1, 1000)}});
  Request(R"({"flush": ""})");
  Say(0, {{Of(1, 1000)}});
  EXPECT_THAT(Orders(), ElementsAre(Tokens{1}));
}

TEST_F(SequencerTest, LowerPriorityNumbersRunFirstAndOvertakeALongTransfer) {
  AllSay({{Of(1, 1000, 7), Of(2, 1000, -1), Of(3, 1000, 7, /*waited=*/true)}});
  EXPECT_THAT(Orders(), ElementsAre(Tokens{2, 1, 3}));

  AllSay({{Of(4, 5 * kSlice, 1)}});
  AllSay({{Of(5, 1000, 0)}});
  EXPECT_THAT(Orders(), ElementsAre(Tokens{4}, Tokens{4}));
  EXPECT_THAT(Orders(), ElementsAre(Tokens{5}, Tokens{4}, Tokens{4}));
  EXPECT_EQ(sequencer_.Status().total().groups_by_reason().at("priority"), 1);
}

TEST_F(SequencerTest, AdaptiveAppliesAllThreeLimitsAndFollowsTheThroughput) {
  Request(R"({"policy": {"strategy": "adaptive", "max_bytes": 4096, "max_operations": 3}})");
  AllSay({{Of(1, 3000), Of(2, 3000), Of(3, 256), Of(4, 256), Of(5, 256)}});
  Pass(absl::Milliseconds(10));
  EXPECT_THAT(Orders(), ElementsAre(Tokens{1}, Tokens{2, 3, 4}, Tokens{5}));

  Request(R"({"policy": {"max_bytes": 26214400, "max_operations": 64}})");
  uint64_t token = 10;
  const auto limits_after = [&](absl::Duration each_transfer) {
    for (int i = 0; i < 40; ++i) {
      AllSay({{Of(++token, 1'000'000, 0, /*waited=*/true)}});
      Orders(each_transfer);
    }
    return sequencer_.Status();
  };
  const v1::FusionStatus slow = limits_after(absl::Milliseconds(1));
  EXPECT_NEAR(slow.bytes_per_second(), 1e9, 1e6);
  EXPECT_NEAR(slow.max_bytes(), 5e6, 1e4);
  EXPECT_NEAR(slow.max_operations(), 5, 1);
  const v1::FusionStatus fast = limits_after(absl::Microseconds(50));
  EXPECT_EQ(fast.max_bytes(), 25 << 20);
  EXPECT_EQ(fast.max_operations(), 64);
  EXPECT_LT(fast.max_delay(), slow.max_delay());
}

TEST_F(SequencerTest, OnlyWaitingStartsTheTimeoutAndTheLateRankGetsTheSameError) {
  Say(0, {{Of(1, 1000)}});
  Pass(absl::Hours(1));
  Say(0, {.waited = {1}});
  Pass(absl::Seconds(30));
  EXPECT_THAT(Mail().warnings, ElementsAre("all_reduce \"1\": rank 0 has waited 30s for rank 1"));
  Pass(absl::Seconds(70));
  const std::string error = Mail().outcomes.at(0).content;
  EXPECT_THAT(error, HasSubstr("rank 0 waited 1m40s for rank 1"));
  Say(1, {{Of(1, 1000)}});
  EXPECT_EQ(sequencer_.TakeMail(1).outcomes.at(0).content, error);
  AllSay({{Of(1, 1000, 0, /*waited=*/true)}});
  EXPECT_THAT(Orders(), ElementsAre(Tokens{1}));
}

TEST_F(SequencerTest, ARankThatLeavesFailsWhatIsPendingAndWhatFollows) {
  AllSay({{Of(1, 1000)}});
  Say(0, {{Of(2, 1000)}});
  Must(sequencer_.Departed(1, now_));
  Say(0, {{Of(3, 1000)}});
  const Downward mail = Mail();
  EXPECT_EQ(mail.outcomes.size(), 3);
  for (const Outcome& each : mail.outcomes)
    EXPECT_THAT(each.content, HasSubstr("rank 1 has exited"));
  EXPECT_EQ(sequencer_.Status().pending_operations(), 0);
}

TEST_F(SequencerTest, ARankThatLeavesInMidTransferFailsTheJob) {
  AllSay({{Of(1, 1000, 0, /*waited=*/true)}});
  EXPECT_THAT(sequencer_.Departed(1, now_), FailsWith(absl::StatusCode::kUnavailable, "rank 1"));
}

}  // namespace
}  // namespace gradweld
