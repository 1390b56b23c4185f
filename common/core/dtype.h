#pragma once

#include <cstdint>

#include "common/core/portable.h"

namespace gradweld {

// The numbers are those of gradweld.v1.DType. Bytes can be moved but take no arithmetic.
enum class DType : uint8_t { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2, kUInt8 = 3 };

GW_PORTABLE constexpr int64_t SizeOf(DType type) {
  if (type == DType::kFloat32) return 4;
  return type == DType::kUInt8 ? 1 : 2;
}

constexpr const char* NameOf(DType type) {
  switch (type) {
    case DType::kFloat32:
      return "float32";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kUInt8:
      return "uint8";
  }
  return "unknown";
}

}  // namespace gradweld
