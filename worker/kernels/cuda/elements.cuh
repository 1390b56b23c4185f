#pragma once

// What the CUDA kernels share: the rules on single floats, and wide loads and stores.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "worker/kernels/cuda/launches.h"

namespace gradweld::cuda {

#define GW_RULE __device__ __forceinline__

using V = float;
GW_RULE V Splat(float value) { return value; }
GW_RULE V Mul(V a, V b) { return __fmul_rn(a, b); }
GW_RULE V Div(V a, V b) { return __fdiv_rn(a, b); }
GW_RULE V Sub(V a, V b) { return __fsub_rn(a, b); }
GW_RULE V MulAdd(V a, V b, V c) { return __fmaf_rn(a, b, c); }
GW_RULE V Sqrt(V a) { return __fsqrt_rn(a); }
GW_RULE V Max(V a, V b) { return a > b ? a : b; }
GW_RULE V WhereEqual(V a, V b, V yes, V no) { return a == b ? yes : no; }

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
