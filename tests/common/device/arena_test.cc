#include "common/device/arena.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "tests/support.h"

namespace gradweld {
namespace {

constexpr int64_t kMiB = 1 << 20;

enum class Kind : uint8_t { kHost, kPinned, kDevice };

std::shared_ptr<Arena> HostArena(int64_t budget, int pools) {
  return Arena::Shared(Arena::Backing::Of(Must(Device::Open({}))), budget, pools);
}

// Blocks are filled with a mark, which must still be there when their queue has passed them.
class RandomUse {
 public:
  RandomUse(std::shared_ptr<Device> device, Kind kind, unsigned seed)
      : device_(std::move(device)),
        arena_(Arena::Shared(kind == Kind::kPinned ? Arena::Backing::StagingOf(device_)
                                                   : Arena::Backing::Of(device_),
                             kBudget, kPools)),
        random_(seed) {
    for (int i = 0; i < 2 * kPools; ++i) {
      accounts_.emplace_back(arena_, i % kPools, [this] { return Fence(); });
    }
  }

  void Run(int actions) {
    for (int i = 0; i < actions; ++i) {
      const unsigned choice = random_() % 16;
      if (choice < 8) Allocate();
      if (choice >= 8 && choice < 15) Free();
      if (choice == 15) Pick().MoveTo(static_cast<int>(random_() % kPools));
      CheckBooks();
    }
    while (!held_.empty()) Free();
    arena_->Trim();
    const PoolStats total = arena_->Total();
    EXPECT_EQ(total.allocated_blocks + total.free_blocks + total.cached_bytes, 0);
    EXPECT_GT(total.peak_bytes, kBudget / 2);
  }

 private:
  static constexpr int64_t kBudget = 8 * kMiB;
  static constexpr int kPools = 3;

  struct Held {
    Buffer buffer;
    char mark;
  };

  Arena::Account& Pick() { return accounts_[random_() % accounts_.size()]; }

  bool Holds(const std::byte* data, int64_t size, char mark) {
    std::string bytes(size, 1);
    Must(device_->CopyNow(bytes.data(), data, size));
    return bytes.find_first_not_of(mark) == std::string::npos;
  }

  void Allocate() {
    const auto size = static_cast<int64_t>(1 + random_() % (1U << (6 + random_() % 16)));
    const absl::StatusOr<Buffer> buffer = Pick().Allocate(size);
    if (!buffer.ok()) {
      EXPECT_THAT(buffer.status(), FailsWith(absl::StatusCode::kResourceExhausted, " bytes"));
      const PoolStats total = arena_->Total();
      const int64_t padded = RoundUp(size, Arena::kAlignment);
      for (const PoolStats& pool : arena_->Stats()) EXPECT_LT(pool.largest_free_block, padded);
      EXPECT_GT(total.allocated_bytes + total.cached_bytes + padded, kBudget);
      return;
    }
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer->data()) % 256, 0);
    EXPECT_TRUE(Holds(buffer->data(), size, 0));
    const std::string marks(size, static_cast<char>(1 + random_() % 100));
    Must(device_->CopyNow(buffer->data(), marks.data(), size));
    held_.push_back({*buffer, marks[0]});
  }

  void Free() {
    if (held_.empty()) return;
    std::swap(held_[random_() % held_.size()], held_.back());
    freeing_ = {held_.back().buffer.data(), held_.back().buffer.size(), held_.back().mark};
    held_.pop_back();
  }

  Marker Fence() {
    return [this, block = freeing_, polls = random_() % 8]() mutable {
      if (polls-- > 0) return false;
      EXPECT_TRUE(std::apply(std::bind_front(&RandomUse::Holds, this), block));
      return true;
    };
  }

  void CheckBooks() {
    const std::vector<PoolStats> pools = arena_->Stats();
    std::vector<int64_t> owned(kPools);
    for (const Arena::Account& account : accounts_) owned[account.pool()] += account.bytes();
    int64_t reserved = 0;
    for (int i = 0; i < kPools; ++i) {
      EXPECT_EQ(pools[i].allocated_bytes, owned[i]);
      EXPECT_LE(pools[i].allocated_bytes, pools[i].peak_bytes);
      EXPECT_THAT(pools[i].fragmentation(), testing::AllOf(testing::Ge(0), testing::Lt(1)));
      reserved += pools[i].allocated_bytes + pools[i].cached_bytes;
    }
    EXPECT_LE(reserved, kBudget);
  }

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<Arena> arena_;
  std::mt19937 random_;
  std::vector<Arena::Account> accounts_;
  std::tuple<const std::byte*, int64_t, char> freeing_;
  std::vector<Held> held_;
};

class KindsTest : public testing::TestWithParam<Kind> {};

TEST_P(KindsTest, RandomUseKeepsTheInvariants) {
  auto device = Device::Open({GetParam() == Kind::kHost ? DeviceId::kCpu : DeviceId::kCuda});
  if (!device.ok()) GTEST_SKIP() << "needs a GPU";
  const std::shared_ptr<Device> shared = *std::move(device);
  for (unsigned seed = 0; seed < (GetParam() == Kind::kHost ? 20 : 1); ++seed) {
    RandomUse(shared, GetParam(), seed).Run(2000);
  }
}

INSTANTIATE_TEST_SUITE_P(Arena, KindsTest,
                         testing::Values(Kind::kHost, Kind::kPinned, Kind::kDevice));

TEST(Arena, BlocksAreSplitAndJoinedWithoutAskingTheSystem) {
  const auto arena = HostArena(64 * kMiB, 1);
  Arena::Account account(arena, 0);
  const std::byte* const first = Must(account.Allocate(3 * kMiB)).data();
  std::vector<Buffer> thirds(3);
  for (Buffer& third : thirds) third = Must(account.Allocate(kMiB));
  thirds[0] = thirds[2] = {};
  EXPECT_EQ(arena->Total().free_blocks, 2);
  EXPECT_EQ(arena->Total().fragmentation(), 0.5);
  thirds.clear();
  EXPECT_EQ(arena->Total().free_blocks, 1);
  EXPECT_EQ(Must(account.Allocate(3 * kMiB)).data(), first);
  EXPECT_EQ(arena->Total().system_allocations, 1);
}

TEST(Arena, APoolMayTakeWhatOthersHaveCached) {
  const auto arena = HostArena(8 * kMiB, 2);
  Arena::Account first(arena, 0);
  Arena::Account second(arena, 1);
  Must(first.Allocate(4 * kMiB));
  EXPECT_EQ(arena->Stats()[0].cached_bytes, 4 * kMiB);
  Buffer all = Must(second.Allocate(8 * kMiB));
  EXPECT_EQ(arena->Stats()[1].pressure(), 2);
  EXPECT_THAT(first.Allocate(1024).status(),
              FailsWith(absl::StatusCode::kResourceExhausted, "needs 1024 bytes"));
  all = {};
  EXPECT_EQ(arena->Total().cached_bytes, 0);  // It was more than the pool's size.
}

}  // namespace
}  // namespace gradweld
