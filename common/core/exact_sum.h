#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/core/portable.h"

namespace gradweld {

// Adds up to 2^31 non-negative doubles without rounding, so the order of addition cannot matter.
// It is a fixed-point number that spans the range of double, in limbs of 32 bits each held in 64.
// Two are added by adding their cells.
struct ExactSum {
  static constexpr int kLimbs = 66;
  static constexpr int kInfinities = kLimbs;
  static constexpr int kNans = kLimbs + 1;
  static constexpr int kCells = kLimbs + 2;

  // The type of CUDA's 64-bit atomics.
  using Cell = unsigned long long;  // NOLINT(google-runtime-int)

  // Adds `value` through `add(Cell*, Cell)`, which may be atomic.
  template <class AddToCell>
  GW_PORTABLE void Add(double value, AddToCell add) {
    constexpr Cell kUnit = Cell{1} << 52;
    Cell bits = 0;
    memcpy(&bits, &value, sizeof bits);
    const Cell exponent = (bits / kUnit) & 0x7ff;
    const Cell fraction = bits % kUnit;
    if (exponent == 0x7ff) {
      add(&cells[fraction == 0 ? kInfinities : kNans], 1);
      return;
    }
    const Cell position = exponent == 0 ? 0 : exponent - 1;
    const Cell digits = exponent == 0 ? fraction : fraction | kUnit;
    const Cell high = digits >> (32 - position % 32);
    add(&cells[position / 32], (digits << (position % 32)) & 0xffffffff);
    add(&cells[position / 32 + 1], high & 0xffffffff);
    add(&cells[position / 32 + 2], high >> 32);
  }

  void Add(double value) {
    Add(value, [](Cell* cell, Cell amount) { *cell += amount; });
  }

  void Add(const ExactSum& other) {
    for (int i = 0; i < kCells; ++i) cells[i] += other.cells[i];
  }

  GW_PORTABLE double Value() const {
    if (cells[kNans] != 0) return NAN;
    if (cells[kInfinities] != 0) return INFINITY;
    double total = 0;
    for (int i = 0; i < kLimbs; ++i) {
      if (cells[i] != 0) total += ldexp(static_cast<double>(cells[i]), 32 * i - 1074);
    }
    return total;
  }

  Cell cells[kCells];
};

}  // namespace gradweld
