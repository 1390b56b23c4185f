#include "common/core/protocol.h"

#include "tests/support.h"

namespace gradweld {
namespace {

const Proposal kStep{.action = Action::kStep,
                     .route = 7,
                     .present = {1, 0, 1},
                     .clips = true,
                     .max_grad_norm = 0.5,
                     .groups = {{.lr = 0.1, .amsgrad = true}, {.momentum = 0.9}},
                     .group_of = {1, -1, 0}};

TEST(Protocol, AProposalSurvivesEncoding) {
  Proposal decoded;
  ASSERT_TRUE(Decode(Encode(kStep), &decoded));
  EXPECT_EQ(Encode(decoded), Encode(kStep));
  EXPECT_TRUE(decoded.groups[0].amsgrad);
  EXPECT_EQ(decoded.groups[1].momentum, 0.9);
  EXPECT_EQ(decoded.group_of, kStep.group_of);
}

TEST(Protocol, ShortLongAndAbsurdMessagesAreRefused) {
  const std::string whole = Encode(kStep);
  Proposal decoded;
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(Decode(whole.substr(0, size), &decoded)) << size;
  }
  EXPECT_FALSE(Decode(whole + "x", &decoded));
  EXPECT_FALSE(Decode(std::string(whole.size(), '\xff'), &decoded));
}

}  // namespace
}  // namespace gradweld
