#include "common/access/token.h"

#include <future>
#include <vector>

#include "tests/support.h"

namespace gradweld {
namespace {

namespace fs = std::filesystem;

class TokenTest : public testing::Test {
 protected:
  TokenTest() {
    setenv("XDG_CONFIG_HOME", folder_.path().c_str(), 1);
    unsetenv("GRADWELD_TOKEN");
  }

  TemporaryFolder folder_;
};

TEST_F(TokenTest, DaemonsThatStartTogetherCreateOnePrivateToken) {
  std::vector<std::future<Token>> daemons(8);
  for (auto& daemon : daemons) {
    daemon = std::async(std::launch::async, [] { return Must(FindToken({}, IfMissing::kCreate)); });
  }
  for (auto& daemon : daemons) {
    const std::string secret = daemon.get().secret;
    EXPECT_EQ(secret, Must(FindToken({}, IfMissing::kFail)).secret);
  }
  EXPECT_EQ(fs::status(folder_.path() / "gradweld/token").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path() / "gradweld"), {}), 1);
}

TEST_F(TokenTest, ClientsCreateNone) {
  EXPECT_THAT(FindToken({}, IfMissing::kFail).status(),
              FailsWith(absl::StatusCode::kUnauthenticated, "GRADWELD_TOKEN"));
  EXPECT_TRUE(fs::is_empty(folder_.path()));
}

TEST_F(TokenTest, AFileBeatsTheEnvironmentAndLosesItsLineEnd) {
  setenv("GRADWELD_TOKEN", " from-environment\n", 1);
  EXPECT_EQ(Must(FindToken({}, IfMissing::kFail)).secret, "from-environment");
  EXPECT_EQ(Must(FindToken(folder_.Write("t", "from-file\r\n"), IfMissing::kFail)).secret,
            "from-file");
}

TEST_F(TokenTest, AnEmptyFileIsNoToken) {
  EXPECT_THAT(FindToken(folder_.Write("t", "\n"), IfMissing::kCreate).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "must be one word"));
}

}  // namespace
}  // namespace gradweld
