#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/core/portable.h"

namespace gradweld {

// Adds up to 2^32 non-negative floats without rounding, so the order of addition cannot matter.
// It is a fixed-point number that spans the range of float, in limbs of 32 bits each held in 64.
struct ExactSum {
  static constexpr int kLimbs = 9;
  static constexpr int kInfinities = kLimbs;
  static constexpr int kNans = kLimbs + 1;
  static constexpr int kCells = kLimbs + 2;

  // The type of CUDA's 64-bit atomics.
  using Cell = unsigned long long;  // NOLINT(google-runtime-int)

  // Adds `value` through `add(Cell*, Cell)`, which may be atomic.
  template <class AddToCell>
  GW_PORTABLE void Add(float value, AddToCell add) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    const uint32_t exponent = (bits >> 23) & 0xff;
    const uint32_t fraction = bits & 0x7fffff;
    if (exponent == 0xff) {
      add(&cells[fraction == 0 ? kInfinities : kNans], 1);
      return;
    }
    const uint32_t position = exponent == 0 ? 0 : exponent - 1;
    const Cell shifted = Cell{exponent == 0 ? fraction : fraction | 0x800000} << (position % 32);
    add(&cells[position / 32], shifted & 0xffffffff);
    add(&cells[position / 32 + 1], shifted >> 32);
  }

  void Add(float value) {
    Add(value, [](Cell* cell, Cell amount) { *cell += amount; });
  }

  void Add(const ExactSum& other) {
    for (int i = 0; i < kCells; ++i) cells[i] += other.cells[i];
  }

  GW_PORTABLE double Value() const {
    if (cells[kNans] != 0) return NAN;
    if (cells[kInfinities] != 0) return INFINITY;
    double total = 0;
    for (int i = kLimbs - 1; i >= 0; --i) total = total * 0x1p32 + static_cast<double>(cells[i]);
    return total * 0x1p-149;
  }

  Cell cells[kCells];
};

}  // namespace gradweld
