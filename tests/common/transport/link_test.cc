#include <future>
#include <random>

#include "common/transport/dialer.h"
#include "common/transport/in_process_link.h"
#include "common/transport/listener.h"
#include "common/transport/message.h"
#include "tests/support.h"

namespace gradweld {
namespace {

constexpr LinkSizes kSizes{.window = 32 << 10, .ring = 64 << 10};
constexpr JobId kJob = 5;

using Blobs = std::vector<std::vector<std::byte>>;

Blobs RandomBlobs(const std::vector<size_t>& sizes, unsigned seed) {
  std::mt19937 random(seed);
  Blobs blobs;
  for (const size_t size : sizes) {
    for (std::byte& byte : blobs.emplace_back(size)) byte = static_cast<std::byte>(random());
  }
  return blobs;
}

std::vector<Bytes> PiecesOf(Blobs& blobs) { return {blobs.begin(), blobs.end()}; }

// Sizes that differ from round to round, so that transfers meet a ring's end at every offset.
std::vector<size_t> SizesOf(unsigned round) {
  return {1 + round % 70, 1 + round * 977 % 30000, 64};
}

Task SendRounds(Link& link, unsigned rounds) {
  for (unsigned round = 0; round < rounds; ++round) {
    Blobs blobs = RandomBlobs(SizesOf(round), round);
    const std::vector<Bytes> pieces = PiecesOf(blobs);
    GW_CO_TRY(co_await Send(link, pieces));
  }
  co_return absl::OkStatus();
}

Task BorrowRounds(Link& link, unsigned rounds) {
  for (unsigned round = 0; round < rounds; ++round) {
    Blobs expected = RandomBlobs(SizesOf(round), round);
    std::vector<Bytes> views = PiecesOf(expected);
    co_await Until([&] { return link.TryBorrow(views) || !link.status().ok(); });
    GW_CO_TRY(link.status());
    for (size_t i = 0; i < views.size(); ++i) {
      EXPECT_NE(views[i].data(), expected[i].data());
      EXPECT_TRUE(std::ranges::equal(views[i], expected[i])) << round;
    }
    link.Release();
  }
  co_return absl::OkStatus();
}

Task Report(Task task, std::promise<absl::Status> outcome) {
  outcome.set_value(co_await task);
  co_return absl::OkStatus();
}

Task SendThenClose(std::unique_ptr<Link> link, std::string message) {
  co_return co_await SendMessage(*link, message);
}

Task Close(std::unique_ptr<Link> link) {
  link.reset();
  co_return absl::OkStatus();
}

class LinkTest : public testing::TestWithParam<Transport>, public LinkHost {
 protected:
  LinkTest() {
    if (GetParam() == Transport::kInProcess) {
      std::tie(near_, far_) = MakeInProcessLinks(near_stream_);
    } else {
      near_ = Must(Connect({.request = {.job = kJob}, .sizes = kSizes}));
      far_ = accepted_.get_future().get();
    }
  }

  absl::StatusOr<std::unique_ptr<Link>> Connect(const Hello& hello) {
    return Dial(GetParam(), listener_->endpoint(), hello, near_stream_);
  }

  absl::Status Accept(const LinkRequest& request, const MakeLink& make) override {
    if (request.job != kJob) return NoSuchJob();
    accepted_.set_value(Must(make(far_stream_)));
    return absl::OkStatus();
  }

  std::future<absl::Status> Start(Stream& stream, Task task) {
    std::promise<absl::Status> outcome;
    std::future<absl::Status> future = outcome.get_future();
    tasks_.Spawn(stream, Report(std::move(task), std::move(outcome)));
    return future;
  }

  Stream near_stream_;
  Stream far_stream_;
  std::promise<std::unique_ptr<Link>> accepted_;
  std::unique_ptr<Listener> listener_ = Must(Listener::Create(Address(), *this));
  std::unique_ptr<Link> near_;
  std::unique_ptr<Link> far_;
  TaskGroup tasks_;
};

TEST_P(LinkTest, LendsTransfersInOrderInBothDirectionsAtOnce) {
  constexpr unsigned kRounds = 600;
  auto near =
      Start(near_->stream(), Both(SendRounds(*near_, kRounds), BorrowRounds(*near_, kRounds)));
  auto far = Start(far_->stream(), Both(SendRounds(*far_, kRounds), BorrowRounds(*far_, kRounds)));
  EXPECT_EQ(near.get(), absl::OkStatus());
  EXPECT_EQ(far.get(), absl::OkStatus());
}

TEST_P(LinkTest, CopiesATransferFarLargerThanItsBuffers) {
  std::vector<size_t> sizes(300, 13);
  sizes[150] = (20 << 20) + 1;
  Blobs sent = RandomBlobs(sizes, 1);
  Blobs received = RandomBlobs(sizes, 2);
  const std::vector<Bytes> from = PiecesOf(sent);
  const std::vector<Bytes> to = PiecesOf(received);
  auto sending = Start(near_->stream(), Send(*near_, from));
  EXPECT_EQ(Start(far_->stream(), Receive(*far_, to)).get(), absl::OkStatus());
  EXPECT_EQ(sending.get(), absl::OkStatus());
  EXPECT_TRUE(received == sent);
}

TEST_P(LinkTest, CarriesMessagesOfAnySize) {
  for (const size_t size : {0, 1, 503, 504, 505, 1 << 20}) {
    const std::string sent = std::string(size, 'x').replace(size / 2, 1, size > 0 ? 1 : 0, 'y');
    std::string received = "stale";
    auto sending = Start(near_->stream(), SendMessage(*near_, sent));
    EXPECT_EQ(Start(far_->stream(), ReceiveMessage(*far_, &received)).get(), absl::OkStatus());
    EXPECT_EQ(sending.get(), absl::OkStatus());
    EXPECT_TRUE(received == sent) << size;
  }
}

TEST_P(LinkTest, DeliversWhatWasSentBeforeACloseAndThenFails) {
  std::string received;
  Start(near_stream_, SendThenClose(std::move(near_), "last words"));
  EXPECT_EQ(Start(far_->stream(), ReceiveMessage(*far_, &received)).get(), absl::OkStatus());
  EXPECT_EQ(received, "last words");
  EXPECT_TRUE(absl::IsUnavailable(Start(far_->stream(), ReceiveMessage(*far_, &received)).get()));
}

TEST_P(LinkTest, ABlockedSenderLearnsThatItsPeerHasGone) {
  std::vector<std::byte> unread(64 << 20);
  auto sending = Start(far_->stream(), Send(*far_, Bytes(unread)));
  Start(near_stream_, Close(std::move(near_)));
  EXPECT_TRUE(absl::IsUnavailable(sending.get()));
}

using DialTest = LinkTest;

TEST_P(DialTest, RefusalsSayWhy) {
  EXPECT_THAT(Connect({.request = {.job = kJob + 1}}).status(),
              FailsWith(absl::StatusCode::kUnauthenticated, "no job with that id and key"));
  EXPECT_THAT(Connect({.protocol = 1, .request = {.job = kJob}}).status(),
              FailsWith(absl::StatusCode::kInvalidArgument, "another version"));
  EXPECT_FALSE(Connect({.request = {.job = kJob}, .sizes = {.ring = int64_t{1} << 40}}).ok());
}

std::string Name(const testing::TestParamInfo<Transport>& info) { return NameOf(info.param); }

INSTANTIATE_TEST_SUITE_P(All, LinkTest,
                         testing::Values(Transport::kInProcess, Transport::kSharedMemory,
                                         Transport::kTcp),
                         Name);
INSTANTIATE_TEST_SUITE_P(All, DialTest, testing::Values(Transport::kSharedMemory, Transport::kTcp),
                         Name);

TEST(Address, ParsesHostAndPort) {
  EXPECT_EQ(Must(Address::Parse(" node-1:80\r\n")).ToString(), "node-1:80");
  EXPECT_EQ(Must(Address::Parse("[::1]:0")).host, "::1");
  for (const char* text : {"", "host", ":80", "host:", "host:65536", "::1", "http://host:80"}) {
    EXPECT_THAT(Address::Parse(text).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, "HOST:PORT"))
        << text;
  }
}

}  // namespace
}  // namespace gradweld
