#pragma once

#include <array>
#include <cstdint>

namespace gradweld {

// The numbers are those of gradweld.v1.DType.
enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kUInt8,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4M3,
  kFloat8E5M2,
};

struct DTypeTraits {
  // An opaque type can be moved but takes no arithmetic.
  enum Kind : uint8_t { kFloat, kInteger, kBoolean, kComplex, kOpaque };

  const char* name;
  int64_t size;
  Kind kind;
};

inline constexpr std::array<DTypeTraits, 18> kDTypes{{
    {"float32", 4, DTypeTraits::kFloat},
    {"bfloat16", 2, DTypeTraits::kFloat},
    {"float16", 2, DTypeTraits::kFloat},
    {"uint8", 1, DTypeTraits::kInteger},
    {"float64", 8, DTypeTraits::kFloat},
    {"int8", 1, DTypeTraits::kInteger},
    {"int16", 2, DTypeTraits::kInteger},
    {"int32", 4, DTypeTraits::kInteger},
    {"int64", 8, DTypeTraits::kInteger},
    {"uint16", 2, DTypeTraits::kInteger},
    {"uint32", 4, DTypeTraits::kInteger},
    {"uint64", 8, DTypeTraits::kInteger},
    {"bool", 1, DTypeTraits::kBoolean},
    {"complex32", 4, DTypeTraits::kComplex},
    {"complex64", 8, DTypeTraits::kComplex},
    {"complex128", 16, DTypeTraits::kComplex},
    {"float8_e4m3fn", 1, DTypeTraits::kOpaque},
    {"float8_e5m2", 1, DTypeTraits::kOpaque},
}};

constexpr bool IsKnown(DType type) { return static_cast<size_t>(type) < kDTypes.size(); }
constexpr int64_t SizeOf(DType type) { return kDTypes[static_cast<size_t>(type)].size; }
constexpr const char* NameOf(DType type) { return kDTypes[static_cast<size_t>(type)].name; }
constexpr DTypeTraits::Kind KindOf(DType type) { return kDTypes[static_cast<size_t>(type)].kind; }

// Whether the optimizers take weights of this type.
constexpr bool IsTrainable(DType type) { return KindOf(type) == DTypeTraits::kFloat; }

// The type in which an optimizer computes, and keeps its state, for weights of this type.
constexpr DType PrecisionOf(DType type) { return type == DType::kFloat64 ? type : DType::kFloat32; }

// The type of each half of a complex number. Any other type is its own.
constexpr DType ComponentOf(DType type) {
  if (type == DType::kComplex32) return DType::kFloat16;
  if (type == DType::kComplex64) return DType::kFloat32;
  return type == DType::kComplex128 ? DType::kFloat64 : type;
}

}  // namespace gradweld
