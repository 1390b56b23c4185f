#pragma once

#include <memory>
#include <utility>

#include "common/transport/link.h"

namespace gradweld {

// Two ends of a Link that copies nothing it can lend, and has no limit on its window. Both are on
// one Stream. When one end is destroyed the other fails at once, and a borrower that finds
// status() not OK must not touch its views again.
std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> MakeInProcessLinks(Stream& stream);

}  // namespace gradweld
