#pragma once

#include <limits>
#include <memory>
#include <utility>

#include "common/transport/link.h"

namespace gradweld {

inline constexpr int64_t kUnlimitedWindow = std::numeric_limits<int64_t>::max();

// Two ends of a Link that copies nothing it can lend, and so needs no limit on its window. Both are
// on one Stream. When one end is destroyed the other fails at once, and a borrower that finds
// status() not OK must not touch its views again.
std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> MakeInProcessLinks(
    Stream& stream, int64_t window = kUnlimitedWindow);

}  // namespace gradweld
