#pragma once

#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "common/core/buffer.h"

namespace gradweld {

enum class SealReason : uint8_t { kSize, kCount, kTime, kFlush, kWait, kPriority, kImmediate };

struct FusionLimits {
  int64_t bytes = std::numeric_limits<int64_t>::max();
  int64_t count = std::numeric_limits<int64_t>::max();
  absl::Duration delay = absl::InfiniteDuration();
  int64_t alignment = 1;
};

// Packs items into groups, each item at an aligned offset. Not thread-safe.
template <class Item>
class FusionBuffer {
 public:
  struct Group {
    std::vector<Item> items;
    int64_t bytes = 0;  // Up to the end of the last item.
    SealReason reason = SealReason::kFlush;
  };

  // Returns the item's offset. Calls `sealed(Group)` for the open group if the item would overflow
  // it, and for the item's own if that is then full.
  template <class Sealed>
  int64_t Add(Item item, int64_t bytes, const FusionLimits& limits, absl::Time now, Sealed sealed) {
    if (!empty() && RoundUp(open_.bytes, limits.alignment) + bytes > limits.bytes) {
      sealed(Seal(SealReason::kSize));
    }
    if (empty()) deadline_ = now + limits.delay;
    const int64_t offset = RoundUp(open_.bytes, limits.alignment);
    open_.bytes = offset + bytes;
    open_.items.push_back(std::move(item));
    if (std::ssize(open_.items) >= limits.count) sealed(Seal(SealReason::kCount));
    return offset;
  }

  Group Seal(SealReason reason) {
    open_.reason = reason;
    deadline_ = absl::InfiniteFuture();
    return std::exchange(open_, {});
  }

  bool empty() const { return open_.items.empty(); }
  const std::vector<Item>& items() const { return open_.items; }
  // When the open group's first item will have waited for the limit's delay.
  absl::Time deadline() const { return deadline_; }

 private:
  Group open_;
  absl::Time deadline_ = absl::InfiniteFuture();
};

}  // namespace gradweld
