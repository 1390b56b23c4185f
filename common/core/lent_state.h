#pragma once

#include <array>

#include "common/core/buffer.h"
#include "common/core/optimizer.h"

namespace gradweld {

// One tensor's state where a worker in this process keeps it, in host memory. Later steps change
// it, and it outlives its job.
struct LentState {
  std::array<Buffer, kPlanes> planes;  // Empty where it has no such plane.
  Buffer steps;                        // A float.
};

}  // namespace gradweld
