#include "common/core/chunks.h"

#include <algorithm>
#include <numeric>

namespace gradweld {

Chunks::Chunks(const Shard& shard, std::span<const uint8_t> active, int64_t limit,
               std::span<const int32_t> turn)
    : shard_(shard), active_(active), limit_(limit), order_(turn.empty() ? 0 : shard.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int slice) { return turn[shard[slice].tensor]; });
}

bool Chunks::Next() {
  ++number_;
  parts_.clear();
  int64_t room = limit_;
  for (; place_ < std::ssize(shard_); ++place_, taken_ = 0) {
    const int index = order_.empty() ? place_ : order_[place_];
    const Slice& slice = shard_[index];
    if (active_[slice.tensor] == 0) continue;
    const int64_t left = slice.count - taken_;
    const bool fits = RoundUp(left, kPaddingElements) <= room;
    const int64_t count = fits ? left : room / kBlockElements * kBlockElements;
    if (count > 0) parts_.push_back({index, slice.tensor, slice.begin + taken_, count});
    if (!fits) {
      taken_ += count;
      break;
    }
    room -= RoundUp(count, kPaddingElements);
  }
  return !parts_.empty();
}

}  // namespace gradweld
