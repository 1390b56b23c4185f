#include "worker/kernels/cuda/elements.cuh"

namespace gradweld::cuda {
namespace {

constexpr int kWarpsPerGroup = 8;
// Each thread has this many loads in flight.
constexpr int kDepth = 8;
constexpr int kStride = kWarp * kQuad;

template <bool kWhole, class Real>
__device__ void Write(const Real (&sums)[kQuad], void* out, int64_t at, int left) {
  Quad<Real> quad;
  for (int i = 0; i < kQuad; ++i) quad.at[i] = sums[i];
  StoreQuad<kWhole>(quad, static_cast<Real*>(out) + at, left);
}

// One warp sums one block, and each thread returns its part of the squares. Which thread takes
// which element does not depend on alignment, so neither do the bits.
template <bool kWhole, class T, class Real = Precision<T>>
GW_RULE Real SumBlock(const SumArguments& a, const SumRow& row, const void* const* terms,
                      int64_t begin, int count) {
  constexpr int kLoads = !kWhole ? 1 : std::is_same_v<T, double> ? 2 : kDepth;
  Real squares = 0;
  for (int first = threadIdx.x % kWarp * kQuad; first < count; first += kLoads * kStride) {
    Real sums[kLoads][kQuad];
    for (auto& quad : sums) {
      for (Real& sum : quad) sum = EmptySum<Real>();
    }
    for (int rank = 0; rank < a.ranks; ++rank) {
      if (terms[rank] == nullptr) continue;
      const T* term = static_cast<const T*>(terms[rank]) + begin + first;
      Quad<T> quads[kLoads];
      for (int k = 0; k < kLoads; ++k)
        quads[k] = LoadQuad<kWhole>(term + k * kStride, count - first);
      const Real factor = Unscale(a.factors[rank], a.loss_scale);
      for (int k = 0; k < kLoads; ++k) {
        for (int i = 0; i < kQuad; ++i)
          sums[k][i] = AddTerm<Real, Real>(sums[k][i], quads[k].at[i], factor);
      }
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      for (Real& sum : sums[k]) {
        sum = FinishSum<Real>(sum, a.divisor);
        squares = MulAdd(sum, sum, squares);
      }
      if (row.out == nullptr) continue;
      const int64_t at = begin + first + k * kStride;
      Write<kWhole>(sums[k], row.out, at, count - first);
    }
  }
  return squares;
}

template <class T>
GW_RULE double SumTyped(const SumArguments& a, const SumRow& row, const BlockPlace& place) {
  const void* const* terms = a.terms + int64_t{place.row} * a.ranks;
  const auto count = static_cast<int>(min(row.count - place.begin, kBlockElements));
  bool whole = count % (kDepth * kStride) == 0 && IsQuadAligned(static_cast<const T*>(row.out));
  for (int rank = 0; rank < a.ranks; ++rank) {
    whole = whole && IsQuadAligned(static_cast<const T*>(terms[rank]));
  }
  Precision<T> squares = whole ? SumBlock<true, T>(a, row, terms, place.begin, count)
                               : SumBlock<false, T>(a, row, terms, place.begin, count);
  for (int half = kWarp / 2; half > 0; half /= 2) squares += __shfl_xor_sync(~0U, squares, half);
  return squares;
}

// With kOnlySquares the compiler knows that there is one rank and no output, and the registers that
// this saves let twice as many warps wait for memory. The atomics add integers, so their order does
// not matter.
template <bool kOnlySquares>
__global__ void __launch_bounds__(kWarpsPerGroup* kWarp, kOnlySquares ? 4 : 1) Sum(SumArguments a) {
  if (kOnlySquares) a.ranks = 1, a.divisor = 1;
  __shared__ ExactSum gathered;
  if (threadIdx.x < ExactSum::kCells) gathered.cells[threadIdx.x] = 0;
  __syncthreads();

  const int64_t block = int64_t{blockIdx.x} * kWarpsPerGroup + threadIdx.x / kWarp;
  if (block < a.index.blocks) {
    const BlockPlace place = Locate(a.index, block);
    SumRow row = a.rows[place.row];
    if (kOnlySquares) row.out = nullptr;
    double squares = 0;
    if (row.type == DType::kFloat64) squares = SumTyped<double>(a, row, place);
    if (row.type == DType::kFloat32) squares = SumTyped<float>(a, row, place);
    if (row.type == DType::kBFloat16) squares = SumTyped<__nv_bfloat16>(a, row, place);
    if (row.type == DType::kFloat16) squares = SumTyped<__half>(a, row, place);
    if (threadIdx.x % kWarp == 0) {
      gathered.Add(squares, [](ExactSum::Cell* cell, ExactSum::Cell n) { atomicAdd(cell, n); });
    }
  }
  __syncthreads();
  if (a.squares != nullptr && threadIdx.x < ExactSum::kCells && gathered.cells[threadIdx.x] != 0) {
    atomicAdd(&a.squares->cells[threadIdx.x], gathered.cells[threadIdx.x]);
  }
}

}  // namespace

cudaError_t LaunchSum(const SumArguments& arguments, cudaStream_t stream) {
  const auto groups = (arguments.index.blocks + kWarpsPerGroup - 1) / kWarpsPerGroup;
  const auto kernel = arguments.only_squares ? Sum<true> : Sum<false>;
  kernel<<<static_cast<unsigned>(groups), kWarpsPerGroup * kWarp, 0, stream>>>(arguments);
  return cudaGetLastError();
}

}  // namespace gradweld::cuda
