#include "common/core/chunks.h"

namespace gradweld {

bool Chunks::Next() {
  ++number_;
  parts_.clear();
  int64_t room = limit_;
  for (; slice_ < std::ssize(shard_); ++slice_, taken_ = 0) {
    const Slice& slice = shard_[slice_];
    if (active_[slice.tensor] == 0) continue;
    const int64_t left = slice.count - taken_;
    const bool fits = RoundUp(left, kPaddingElements) <= room;
    const int64_t count = fits ? left : room / kBlockElements * kBlockElements;
    if (count > 0) parts_.push_back({slice_, slice.tensor, slice.begin + taken_, count});
    if (!fits) {
      taken_ += count;
      break;
    }
    room -= RoundUp(count, kPaddingElements);
  }
  return !parts_.empty();
}

}  // namespace gradweld
