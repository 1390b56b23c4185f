#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/collective/collective.h"

namespace gradweld {

// One source's elements, in host memory of any alignment.
struct Operand {
  const std::byte* data = nullptr;
  bool wide = false;  // They are a host's partial result, in the wide type.
  bool opens_host = false;
};

// Reduces the operands of each host in order, and then the hosts in order. `out` may be one of the
// operands if it has their type. The arithmetic must be defined, and its type not complex.
void Combine(const Arithmetic& arithmetic, std::span<const Operand> operands, std::byte* out,
             int64_t count);

}  // namespace gradweld
