#pragma once

// The kernels' arithmetic again, in float64 and from the definitions.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "common/core/dtype.h"
#include "common/core/optimizer.h"

namespace gradweld::reference {

struct Format {
  int fraction_bits;
  int bias;
};

inline Format FormatOf(DType type) {
  if (type == DType::kFloat64) return {52, 1023};
  if (type == DType::kFloat32) return {23, 127};
  return type == DType::kBFloat16 ? Format{7, 127} : Format{10, 15};
}

inline double Decode(DType type, uint64_t bits) {
  if (type == DType::kFloat64) return std::bit_cast<double>(bits);
  const auto [fraction_bits, bias] = FormatOf(type);
  const uint32_t sign = 1U << (8 * SizeOf(type) - 1);
  const auto exponent = static_cast<int>((bits & (sign - 1)) >> fraction_bits);
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  double magnitude = std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - bias);
  if (exponent == 2 * bias + 1) magnitude = fraction == 0 ? INFINITY : NAN;
  return (bits & sign) != 0 ? -magnitude : magnitude;
}

// Rounds to nearest even. `value` must not be NaN.
inline uint64_t Encode(DType type, double value) {
  if (type == DType::kFloat64) return std::bit_cast<uint64_t>(value);
  const auto [fraction_bits, bias] = FormatOf(type);
  const double magnitude = std::min(std::abs(value), std::ldexp(1, bias + 1));
  const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
  const auto units =
      static_cast<uint32_t>(std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent)));
  const uint32_t sign = std::signbit(value) ? 1U << (8 * SizeOf(type) - 1) : 0;
  return sign | ((static_cast<uint32_t>(exponent + bias - 1) << fraction_bits) + units);
}

inline double Round(DType type, double value) { return Decode(type, Encode(type, value)); }

struct Element {
  double weight;
  double moments[kMaxMoments];
};

// `step` counts from 1.
inline Element Step(Rule rule, const GroupOptions& o, int step, double gradient, Element e) {
  auto& [first, second, largest] = e.moments;
  double g = o.maximize ? -gradient : gradient;
  if (o.decoupled_weight_decay) {
    e.weight *= 1 - o.lr * o.weight_decay;
  } else {
    g += o.weight_decay * e.weight;
  }
  if (rule == Rule::kAdam) {
    first = o.beta1 * first + (1 - o.beta1) * g;
    second = o.beta2 * second + (1 - o.beta2) * g * g;
    if (o.amsgrad) largest = std::max(largest, second);
    const double variance = (o.amsgrad ? largest : second) / (1 - std::pow(o.beta2, step));
    g = first / (1 - std::pow(o.beta1, step)) / (std::sqrt(variance) + o.eps);
  } else if (o.momentum != 0) {
    first = step == 1 ? g : o.momentum * first + (1 - o.dampening) * g;
    g = o.nesterov ? g + o.momentum * first : first;
  }
  e.weight -= o.lr * g;
  return e;
}

}  // namespace gradweld::reference
