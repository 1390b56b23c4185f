#include "worker/engine/agreement.h"

#include "tests/support.h"

namespace gradweld {
namespace {

const RouteSpec kSpec{.rule = Rule::kAdam,
                      .tensors = {{.shape = {4}, .moments = 2}, {.shape = {2}, .moments = 2}}};
const Proposal kStep{
    .action = Action::kStep, .present = {1, 0}, .groups = {{.lr = 0.1}, {}}, .group_of = {0, 1}};

template <class Change>
Proposal Changed(Change change) {
  Proposal proposal = kStep;
  change(proposal);
  return proposal;
}

template <class Change>
std::string Disagreement(Change change) {
  const std::vector<const RouteSpec*> specs(3, &kSpec);
  return MessageOf(CheckAgreement(std::vector{kStep, kStep, Changed(change)}, specs));
}

TEST(Agreement, ShowsBothSidesOfADifference) {
  using testing::HasSubstr;
  EXPECT_THAT(Disagreement([](Proposal& p) { p.groups[0].lr = 0.1000001; }),
              HasSubstr("lr of parameter group 0 is 0.1 on rank 0 but 0.1000001 on rank 2"));
  EXPECT_THAT(Disagreement([](Proposal& p) { p.clips = true, p.max_grad_norm = 2; }),
              HasSubstr("max_grad_norm is None on rank 0 but 2 on rank 2"));
  EXPECT_THAT(Disagreement([](Proposal& p) { p.group_of[1] = 0; }),
              HasSubstr("the parameter group of tensor 1 is 1 on rank 0 but 0 on rank 2"));
  EXPECT_THAT(Disagreement([](Proposal& p) { p.action = Action::kLoadState; }),
              HasSubstr("optimizer step on rank 0 but loading optimizer state on rank 2"));
}

TEST(Agreement, RanksMayDifferInTheirGradientsAndLossScale) {
  EXPECT_EQ(Disagreement([](Proposal& p) { p.present = {0, 1}, p.loss_scale = 8; }), "");
}

TEST(Agreement, AnIdleRanksSettingsDoNotCount) {
  const Proposal idle = Changed([](Proposal& p) { p.idle = true, p.groups[0].lr = 5; });
  const Proposal other = Changed([](Proposal& p) { p.groups[0].lr = 2; });
  const std::vector<const RouteSpec*> specs(3, &kSpec);
  EXPECT_EQ(Speaker(std::vector{idle, kStep, kStep}), 1);
  EXPECT_TRUE(CheckAgreement(std::vector{idle, kStep, kStep}, specs).ok());
  EXPECT_THAT(MessageOf(CheckAgreement(std::vector{idle, kStep, other}, specs)),
              testing::HasSubstr("0.1 on rank 1 but 2 on rank 2"));
}

TEST(Agreement, DriftIsNamedByTensorAndRanks) {
  using Checksums = std::vector<std::vector<uint64_t>>;
  const Shard shard = {{1, 0, 2}, {0, 0, 4}};
  EXPECT_EQ(DescribeDrift(Checksums{{}, {7, 8}, {7, 8}}, shard, kSpec), "");
  EXPECT_THAT(DescribeDrift(Checksums{{}, {7, 8}, {7, 9}}, shard, kSpec),
              testing::HasSubstr("tensor 0 differ between rank 1 and rank 2"));
}

TEST(Agreement, AProposalThatWouldReachPastItsStateIsRefused) {
  const auto fits = [](auto change) { return CheckProposal(Changed(change), kSpec, 2).ok(); };
  EXPECT_TRUE(fits([](Proposal& p) { p.group_of[1] = -1; }));
  EXPECT_FALSE(fits([](Proposal& p) { p.group_of[0] = -1; }));
  EXPECT_FALSE(fits([](Proposal& p) { p.group_of[1] = 2; }));
  EXPECT_FALSE(fits([](Proposal& p) { p.present.pop_back(); }));
  EXPECT_FALSE(fits([](Proposal& p) { p.groups[1].amsgrad = true; }));
  EXPECT_FALSE(fits([](Proposal& p) { p.clips = true; }));
  EXPECT_FALSE(fits([](Proposal& p) { p.action = Action::kLoadState; }));
}

}  // namespace
}  // namespace gradweld
