#pragma once

#include <memory>

#include "common/transport/segment.h"

namespace gradweld {

// A Link over a Segment whose capacity is at least twice `window`. One end has `side` 0 and the
// other 1. The Unix socket wakes an end that sleeps, and tells it when the other has gone.
std::unique_ptr<Link> MakeSharedMemoryLink(Stream& stream, Descriptor socket, Segment segment,
                                           int side, int64_t window);

}  // namespace gradweld
