#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "worker/kernels/reduce.h"

namespace gradweld {

// Reduces the operands of each host in order, and then the hosts in order. `out` may be one of the
// operands if it has their type. The arithmetic must be defined, and its type not complex.
void Combine(const Arithmetic& arithmetic, std::span<const Operand> operands, std::byte* out,
             int64_t count);

}  // namespace gradweld
