#include "common/device/arena.h"

#include <algorithm>
#include <cstring>

#include "absl/time/clock.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

constexpr int64_t kLeastSegmentAtMost = 2 << 20;

double Ratio(int64_t part, int64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

// What the unused ends of such segments hold back from a large request is under 1% of the budget.
int64_t LeastSegment(int64_t budget, int64_t pools) {
  return std::min(budget / (128 * pools) / Arena::kAlignment * Arena::kAlignment,
                  kLeastSegmentAtMost);
}

}  // namespace

double PoolStats::fragmentation() const {
  return Ratio(cached_bytes - largest_free_block, cached_bytes);
}

double PoolStats::pressure() const { return Ratio(allocated_bytes, size); }

Arena::Backing Arena::Backing::Of(const std::shared_ptr<Device>& device) {
  return {device->id().kind == DeviceId::kCpu ? "host" : "device",
          [device](int64_t size) { return device->Allocate(size); },
          [device](std::byte* data, int64_t size) { return device->ZeroNow(data, size); }};
}

Arena::Backing Arena::Backing::StagingOf(const std::shared_ptr<Device>& device) {
  return {"pinned", [device](int64_t size) { return device->AllocateStaging(size); },
          [](std::byte* data, int64_t size) {
            std::memset(data, 0, size);
            return absl::OkStatus();
          }};
}

Arena::Account::Account(std::shared_ptr<Arena> arena, int pool, Fence fence)
    : arena_(std::move(arena)), books_(std::make_shared<Books>()) {
  books_->pool = pool;
  books_->fence = std::move(fence);
}

Arena::Arena(Backing backing, int64_t budget, const std::vector<int64_t>& sizes)
    : backing_(std::move(backing)),
      budget_(budget),
      pool_count_(static_cast<int>(sizes.size())),
      least_segment_(LeastSegment(budget, pool_count_)) {
  for (const int64_t size : sizes) pools_.push_back({.stats = {.size = size}});
}

std::shared_ptr<Arena> Arena::Shared(Backing backing, int64_t budget, int pools) {
  return std::make_shared<Arena>(std::move(backing), budget,
                                 std::vector<int64_t>(pools, budget / pools));
}

absl::StatusOr<Buffer> Arena::Allocate(const std::shared_ptr<Books>& books, int64_t size,
                                       bool alone) {
  if (size == 0) return Buffer();
  const int64_t padded = RoundUp(size, kAlignment);
  absl::ReleasableMutexLock lock(&mutex_);
  Reap();
  GW_ASSIGN(const Place place, Find(books->pool, padded, alone));
  Split(place, padded);
  Block& block = place->second;
  block.pool = books->pool;
  block.owner = books.get();
  block.alone = alone;
  Count(block, 1);
  const bool dirty = std::exchange(block.dirty, true);
  std::byte* const address = place->first;
  lock.Release();

  Buffer buffer(address, size,
                [self = shared_from_this(), books](std::byte* own) { self->Retire(own, books); });
  if (dirty) GW_TRY(backing_.zero(address, size));
  return buffer;
}

absl::StatusOr<Arena::Place> Arena::Find(int pool, int64_t size, bool alone) {
  if (const auto own = alone ? std::nullopt : BestFit(pool, size, /*thrifty=*/true)) return *own;
  absl::StatusOr<Place> grown = Grow(pool, alone ? size : std::max(size, least_segment_));
  if (!absl::IsResourceExhausted(grown.status())) return grown;

  // Under pressure every pool gives back what it does not use.
  AwaitRetired();
  ReleaseFreeSegments();
  for (int i = 0; !alone && i < pools(); ++i) {
    if (const auto spare = BestFit((pool + i) % pools(), size, /*thrifty=*/false)) return *spare;
  }
  return Grow(pool, size);
}

// A small block in a large segment would keep all of that from the system, so a thrifty search
// leaves a segment whole unless it would use a good part of it.
std::optional<Arena::Place> Arena::BestFit(int pool, int64_t size, bool thrifty) {
  const auto found = pools_[pool].free.lower_bound({size, nullptr});
  if (found == pools_[pool].free.end()) return std::nullopt;
  const auto place = blocks_.find(found->second);
  const int64_t segment = segments_.at(place->second.segment).size();
  if (thrifty && segment > least_segment_ && size < segment / 4) return std::nullopt;
  List(place, -1);
  return place;
}

absl::StatusOr<Arena::Place> Arena::Grow(int pool, int64_t size) {
  const auto needs = [&] {
    return absl::StrCat("stream ", pool, " needs ", FormatExactBytes(size), " of ", name(),
                        " memory, with ", FormatExactBytes(allocated_), " in use");
  };
  if (size > budget_ - reserved_) {
    return absl::ResourceExhaustedError(absl::StrCat(needs(), ", but the budget (--memory) has ",
                                                     FormatExactBytes(budget_ - reserved_),
                                                     " left in one piece"));
  }
  const absl::StatusOr<Buffer> segment = backing_.allocate(size);
  if (!segment.ok()) return Annotate(needs(), segment.status());
  std::byte* const base = segment->data();
  segments_[base] = *segment;
  reserved_ += size;
  ++pools_[pool].stats.system_allocations;
  return blocks_.emplace(base, Block{.size = size, .segment = base, .pool = pool}).first;
}

void Arena::Split(Place place, int64_t size) {
  Block rest = place->second;
  rest.size -= size;
  place->second.size = size;
  if (rest.size > 0) List(blocks_.emplace(place->first + size, rest).first, 1);
}

void Arena::Retire(std::byte* address, const std::shared_ptr<Books>& books) {
  // A queue that cannot be marked has failed, and reads nothing any more.
  Marker passed = books->fence ? books->fence().value_or(nullptr) : nullptr;
  const absl::MutexLock lock(&mutex_);
  retired_.push_back({address, books, std::move(passed)});
  Reap();
}

void Arena::Reap() {
  std::erase_if(retired_, [&](const Retired& retired) {
    if (retired.passed && !retired.passed().value_or(true)) return false;
    Free(blocks_.find(retired.address));
    return true;
  });
}

void Arena::AwaitRetired() {
  for (Reap(); !retired_.empty(); Reap()) absl::SleepFor(absl::Microseconds(100));
}

void Arena::Free(Place place) {
  Count(place->second, -1);
  place->second.owner = nullptr;
  const int pool = place->second.pool;
  const auto joins = [&](Place other) {
    return other->second.segment == place->second.segment && other->second.owner == nullptr;
  };
  if (const auto next = std::next(place); next != blocks_.end() && joins(next)) {
    List(next, -1);
    place->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (place != blocks_.begin() && joins(std::prev(place))) {
    const auto previous = std::prev(place);
    List(previous, -1);
    previous->second.size += place->second.size;
    previous->second.pool = pool;
    previous->second.dirty = true;
    blocks_.erase(std::exchange(place, previous));
  }
  List(place, 1);
  const PoolStats& stats = pools_[pool].stats;
  const bool outgrown = stats.allocated_bytes + stats.cached_bytes > stats.size;
  if (IsSegment(place) && (place->second.alone || outgrown)) Release(place);
}

void Arena::List(Place place, int sign) {
  Pool& pool = pools_[place->second.pool];
  const std::pair entry(place->second.size, place->first);
  if (sign > 0) {
    pool.free.insert(entry);
  } else {
    pool.free.erase(entry);
  }
  pool.stats.cached_bytes += sign * entry.first;
  pool.stats.free_blocks += sign;
  pool.stats.largest_free_block = pool.free.empty() ? 0 : pool.free.rbegin()->first;
}

void Arena::Count(const Block& block, int sign) {
  PoolStats& stats = pools_[block.pool].stats;
  stats.allocated_bytes += sign * block.size;
  stats.allocated_blocks += sign;
  stats.peak_bytes = std::max(stats.peak_bytes, stats.allocated_bytes);
  block.owner->bytes += sign * block.size;
  allocated_ += sign * block.size;
  peak_ = std::max(peak_, allocated_);
}

bool Arena::IsSegment(Place place) const {
  return place->second.size == segments_.at(place->second.segment).size();
}

void Arena::Release(Place place) {
  List(place, -1);
  reserved_ -= place->second.size;
  segments_.erase(place->first);
  blocks_.erase(place);
}

void Arena::ReleaseFreeSegments() {
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto place = next++;
    if (place->second.owner == nullptr && IsSegment(place)) Release(place);
  }
}

void Arena::Trim() {
  const absl::MutexLock lock(&mutex_);
  AwaitRetired();
  ReleaseFreeSegments();
}

void Arena::Move(Books& books, int pool) {
  const absl::MutexLock lock(&mutex_);
  books.pool = pool;
  for (auto& [address, block] : blocks_) {
    if (block.owner != &books) continue;
    Count(block, -1);
    block.pool = pool;
    Count(block, 1);
  }
}

std::vector<PoolStats> Arena::Stats() {
  const absl::MutexLock lock(&mutex_);
  Reap();
  std::vector<PoolStats> stats;
  stats.reserve(pools_.size());
  for (const Pool& pool : pools_) stats.push_back(pool.stats);
  return stats;
}

PoolStats Arena::Total() {
  PoolStats total{.size = budget_};
  for (const PoolStats& pool : Stats()) {
    total.allocated_bytes += pool.allocated_bytes;
    total.cached_bytes += pool.cached_bytes;
    total.allocated_blocks += pool.allocated_blocks;
    total.free_blocks += pool.free_blocks;
    total.largest_free_block += pool.largest_free_block;
    total.system_allocations += pool.system_allocations;
  }
  const absl::MutexLock lock(&mutex_);
  total.peak_bytes = peak_;
  return total;
}

}  // namespace gradweld
