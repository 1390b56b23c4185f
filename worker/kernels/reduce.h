#pragma once

// A collective's arithmetic on one pair of elements, for the CPU and CUDA alike.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "common/collective/arithmetic.h"
#include "common/core/portable.h"

namespace gradweld {

// One source's elements. In host memory they may have any alignment.
struct Operand {
  const std::byte* data = nullptr;
  bool wide = false;  // They are a host's partial result, in the wide type.
  bool opens_host = false;
};

// Integers wrap around and a NaN wins, as in torch.
template <class T, Reduction kReduction>
GW_PORTABLE T Reduce(T a, T b) {
  using Ring = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if constexpr (kReduction == Reduction::kSum) return static_cast<Ring>(a) + static_cast<Ring>(b);
  if constexpr (kReduction == Reduction::kMin) return (b < a) | (b != b) ? b : a;
  if constexpr (kReduction == Reduction::kMax) return (b > a) | (b != b) ? b : a;
  if constexpr (kReduction == Reduction::kProduct) {
    return static_cast<Ring>(a) * static_cast<Ring>(b);
  }
  if constexpr (kReduction == Reduction::kAnd) return a & b;
  if constexpr (kReduction == Reduction::kOr) return a | b;
  if constexpr (kReduction == Reduction::kXor) return a ^ b;
}

// Calls `use.operator()<reduction>()` with the one that pairs are reduced by.
template <class T, class Use>
auto DispatchReduction(const Arithmetic& arithmetic, Use use) {
  const Reduction reduction = arithmetic.reduction;
  if (reduction == Reduction::kMin) return use.template operator()<Reduction::kMin>();
  if (reduction == Reduction::kMax) return use.template operator()<Reduction::kMax>();
  if (reduction == Reduction::kProduct) return use.template operator()<Reduction::kProduct>();
  if constexpr (std::is_integral_v<T>) {
    const bool is_any = reduction == Reduction::kSum && arithmetic.type == DType::kBool;
    if (reduction == Reduction::kOr || is_any) return use.template operator()<Reduction::kOr>();
    if (reduction == Reduction::kAnd) return use.template operator()<Reduction::kAnd>();
    if (reduction == Reduction::kXor) return use.template operator()<Reduction::kXor>();
  }
  return use.template operator()<Reduction::kSum>();
}

// Calls `use.operator()<Narrow, Wide>()` with the types of the elements and of the arithmetic.
template <class BFloat16, class Float16, class Use>
auto DispatchTypes(const Arithmetic& arithmetic, Use use) {
  const auto integer = [&]<class T>(T /*zero*/) {
    return arithmetic.wide() == arithmetic.type ? use.template operator()<T, T>()
                                                : use.template operator()<T, int64_t>();
  };
  switch (arithmetic.type) {
    case DType::kFloat32:
      return use.template operator()<float, float>();
    case DType::kFloat64:
      return use.template operator()<double, double>();
    case DType::kBFloat16:
      return use.template operator()<BFloat16, float>();
    case DType::kFloat16:
      return use.template operator()<Float16, float>();
    case DType::kInt8:
      return integer(int8_t{});
    case DType::kInt16:
      return integer(int16_t{});
    case DType::kInt32:
      return integer(int32_t{});
    case DType::kInt64:
      return integer(int64_t{});
    case DType::kUInt16:
      return integer(uint16_t{});
    case DType::kUInt32:
      return integer(uint32_t{});
    case DType::kUInt64:
      return integer(uint64_t{});
    default:
      return integer(uint8_t{});
  }
}

}  // namespace gradweld
