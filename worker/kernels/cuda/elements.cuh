#pragma once

// What the CUDA kernels share: the rules on single numbers, and wide loads and stores.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "worker/kernels/cuda/launches.h"

namespace gradweld::cuda {

#define GW_RULE __device__ __forceinline__

// The type of a type's state and arithmetic.
template <class T>
using Precision = std::conditional_t<std::is_same_v<T, double>, double, float>;

GW_RULE float Mul(float a, float b) { return __fmul_rn(a, b); }
GW_RULE float Div(float a, float b) { return __fdiv_rn(a, b); }
GW_RULE float Sub(float a, float b) { return __fsub_rn(a, b); }
GW_RULE float MulAdd(float a, float b, float c) { return __fmaf_rn(a, b, c); }
GW_RULE float Sqrt(float a) { return __fsqrt_rn(a); }
GW_RULE double Mul(double a, double b) { return __dmul_rn(a, b); }
GW_RULE double Div(double a, double b) { return __ddiv_rn(a, b); }
GW_RULE double Sub(double a, double b) { return __dsub_rn(a, b); }
GW_RULE double MulAdd(double a, double b, double c) { return __fma_rn(a, b, c); }
GW_RULE double Sqrt(double a) { return __dsqrt_rn(a); }
GW_RULE float WhereEqual(float a, float b, float yes, float no) { return a == b ? yes : no; }

template <class V>
GW_RULE V Splat(V value) {
  return value;
}

template <class V>
GW_RULE V Max(V a, V b) {
  return a > b ? a : b;
}

#include "worker/kernels/rules-inl.h"

inline constexpr int kWarp = 32;

// A thread works on four neighbours at a time.
inline constexpr int kQuad = 4;

template <class T>
struct alignas(kQuad * sizeof(T)) Quad {
  T at[kQuad];
};

template <class T>
GW_RULE bool IsQuadAligned(const T* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(Quad<T>) == 0;
}

// With kWhole, all four are there and aligned. Otherwise only `left` are, and the rest read as 0.
template <bool kWhole, class T>
GW_RULE Quad<T> LoadQuad(const T* from, int left = kQuad) {
  if constexpr (kWhole) {
    return *reinterpret_cast<const Quad<T>*>(from);
  } else {
    Quad<T> quad;
    for (int i = 0; i < kQuad; ++i) quad.at[i] = i < left ? from[i] : T(0.0F);
    return quad;
  }
}

template <bool kWhole, class T>
GW_RULE void StoreQuad(const Quad<T>& quad, T* to, int left = kQuad) {
  if constexpr (kWhole) {
    *reinterpret_cast<Quad<T>*>(to) = quad;
  } else {
    for (int i = 0; i < kQuad; ++i) {
      if (i < left) to[i] = quad.at[i];
    }
  }
}

struct BlockPlace {
  int row;
  int64_t begin;  // In elements, from the start of the row.
};

// The threads of a warp search together, narrowing 32-fold with each load.
GW_RULE BlockPlace Locate(const BlockIndex& index, int64_t block) {
  int row = 0;
  for (int span = index.rows; span > 1;) {
    span = (span + kWarp - 1) / kWarp;
    const int probe = row + span * static_cast<int>(threadIdx.x % kWarp);
    const bool reached = probe < index.rows && index.firsts[probe] <= block;
    row += span * (__popc(__ballot_sync(~0U, reached)) - 1);
  }
  return {row, (block - index.firsts[row]) * kBlockElements};
}

}  // namespace gradweld::cuda
