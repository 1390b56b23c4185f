#pragma once

// Memory pools, one for each Stream, that draw on one budget.
//
// The system's memory comes in segments, which are cut into blocks. At all times:
//  - the blocks of a segment tile it, and each belongs to one pool;
//  - no two neighbours in a segment are both free;
//  - the segments come to no more than the budget;
//  - a block whose Buffer is gone stays allocated until its queue has passed it.

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/device/device.h"

namespace gradweld {

struct PoolStats {
  // What it can hand out before it outgrows its size.
  int64_t free_bytes() const { return std::max(size - allocated_bytes, cached_bytes); }
  // The part of the cached bytes that is not in the largest free block.
  double fragmentation() const;
  double pressure() const;

  int64_t size = 0;  // For all pools together, the budget.
  int64_t allocated_bytes = 0;
  int64_t cached_bytes = 0;  // In free blocks.
  int64_t allocated_blocks = 0;
  int64_t free_blocks = 0;
  int64_t largest_free_block = 0;  // For all pools together, the sum of theirs.
  int64_t peak_bytes = 0;
  int64_t system_allocations = 0;
};

// Thread-safe. It lives as long as any of its Buffers.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr int64_t kAlignment = 512;

  struct Backing {
    static Backing Of(const std::shared_ptr<Device>& device);
    static Backing StagingOf(const std::shared_ptr<Device>& device);

    std::string name;                                         // "host", "pinned" or "device".
    std::function<absl::StatusOr<Buffer>(int64_t)> allocate;  // Zeroed.
    std::function<absl::Status(std::byte*, int64_t)> zero;
  };

  // One operation's blocks, which are all in one pool.
  class Account {
   public:
    // Marks the end of the queue that uses the blocks. Without one they are free at once.
    using Fence = std::function<absl::StatusOr<Marker>()>;

    Account(std::shared_ptr<Arena> arena, int pool, Fence fence = nullptr);

    // Zeroed memory. Fails with ResourceExhausted, giving the bytes needed and free.
    absl::StatusOr<Buffer> Allocate(int64_t size) { return arena_->Allocate(books_, size, false); }
    // Likewise, in a segment of its own, which another process may map.
    absl::StatusOr<Buffer> AllocateAlone(int64_t size) {
      return arena_->Allocate(books_, size, true);
    }
    // Hands its blocks to another pool. No byte is copied.
    void MoveTo(int pool) { arena_->Move(*books_, pool); }

    int pool() const { return books_->pool; }
    int64_t bytes() const { return books_->bytes; }
    const Arena& arena() const { return *arena_; }

   private:
    friend class Arena;
    struct Books {
      std::atomic<int> pool;
      std::atomic<int64_t> bytes;
      Fence fence;
    };

    std::shared_ptr<Arena> arena_;
    std::shared_ptr<Books> books_;
  };

  // A pool keeps free segments while it is within its size. It may grow past that, up to the
  // budget.
  Arena(Backing backing, int64_t budget, const std::vector<int64_t>& sizes);
  // With an equal share of the budget for each pool.
  static std::shared_ptr<Arena> Shared(Backing backing, int64_t budget, int pools);

  // Gives all free segments back to the system, after waiting for blocks that are still read.
  void Trim();

  const std::string& name() const { return backing_.name; }
  int64_t budget() const { return budget_; }
  int pools() const { return pool_count_; }
  std::vector<PoolStats> Stats();
  PoolStats Total();

 private:
  using Books = Account::Books;

  struct Block {
    int64_t size = 0;
    std::byte* segment = nullptr;
    int pool = 0;
    Books* owner = nullptr;  // Null while it is free.
    bool dirty = false;
    bool alone = false;
  };
  using Place = std::map<std::byte*, Block>::iterator;

  struct Pool {
    PoolStats stats;
    std::set<std::pair<int64_t, std::byte*>> free;  // By size.
  };

  struct Retired {
    std::byte* address;
    std::shared_ptr<Books> books;
    Marker passed;
  };

  absl::StatusOr<Buffer> Allocate(const std::shared_ptr<Books>& books, int64_t size, bool alone);
  void Retire(std::byte* address, const std::shared_ptr<Books>& books);
  void Move(Books& books, int pool);

  // These need the lock. The first three give a free block that is on no list.
  absl::StatusOr<Place> Find(int pool, int64_t size, bool alone);
  std::optional<Place> BestFit(int pool, int64_t size, bool thrifty);
  absl::StatusOr<Place> Grow(int pool, int64_t size);
  void Split(Place place, int64_t size);
  void Free(Place place);
  void List(Place place, int sign);
  void Count(const Block& block, int sign);
  bool IsSegment(Place place) const;
  void Release(Place place);
  void ReleaseFreeSegments();
  void Reap();
  void AwaitRetired();

  const Backing backing_;
  const int64_t budget_;
  const int pool_count_;
  const int64_t least_segment_;

  absl::Mutex mutex_;
  std::vector<Pool> pools_;
  std::map<std::byte*, Buffer> segments_;
  std::map<std::byte*, Block> blocks_;
  std::list<Retired> retired_;
  int64_t reserved_ = 0;
  int64_t allocated_ = 0;
  int64_t peak_ = 0;
};

}  // namespace gradweld
