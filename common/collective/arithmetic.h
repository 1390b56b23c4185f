#pragma once

#include <cstdint>

#include "common/core/dtype.h"

namespace gradweld {

// The numbers are those of gradweld.v1.Reduction.
enum class Reduction : uint8_t { kSum, kAvg, kMin, kMax, kProduct, kAnd, kOr, kXor };

// How terms of one type become a result.
struct Arithmetic {
  DType type = DType::kFloat32;
  Reduction reduction = Reduction::kSum;
  double scale = 1;  // Multiplies a sum.
  int ranks = 1;     // Divides an average.
  // The result is one host's share: it stays in the wide type, and is not scaled or divided.
  bool partial = false;

  bool defined() const;
  // What the terms are accumulated in.
  DType wide() const;
};

}  // namespace gradweld
