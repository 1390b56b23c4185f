#include <algorithm>
#include <type_traits>

#include "worker/kernels/cuda/elements.cuh"

namespace gradweld::cuda {
namespace {

constexpr int kUpdateThreads = 256;
constexpr int kDecideThreads = 1024;

template <bool kWhole, Variant kVariant, class Weight, class Gradient>
__device__ void UpdateQuad(const UpdateRow& row, const Coefficients& c, int64_t at, int left) {
  constexpr bool kHasMaster = !std::is_same_v<Weight, float>;
  constexpr int kMoments = MomentsOf(kVariant);
  Weight* const weight_at = static_cast<Weight*>(row.weight) + at;
  const auto gradients = LoadQuad<kWhole>(static_cast<const Gradient*>(row.gradient) + at, left);
  Quad<Weight> weights = LoadQuad<kWhole>(weight_at, left);
  Quad<float> masters{};
  Quad<float> moments[kMaxMoments] = {};
  if constexpr (kHasMaster) masters = LoadQuad<true>(row.planes[kMasterPlane] + at);
  for (int m = 0; m < kMoments; ++m) moments[m] = LoadQuad<true>(row.planes[m] + at);

  for (int i = 0; i < kQuad; ++i) {
    float weight = weights.at[i];
    if constexpr (kHasMaster) weight = RefreshMaster(masters.at[i], Weight(masters.at[i]), weight);
    ApplyRule<kVariant>(c, gradients.at[i], weight, moments[0].at[i], moments[1].at[i],
                        moments[2].at[i]);
    masters.at[i] = weight;
    weights.at[i] = Weight(weight);
  }

  for (int m = 0; m < kMoments; ++m) StoreQuad<true>(moments[m], row.planes[m] + at);
  if constexpr (kHasMaster) StoreQuad<true>(masters, row.planes[kMasterPlane] + at);
  StoreQuad<kWhole>(weights, weight_at, left);
}

template <Variant kVariant, class Weight, class Gradient>
__device__ void UpdateBlock(const UpdateRow& row, const Coefficients& c, int64_t begin) {
  const auto count = static_cast<int>(min(row.count - begin, kBlockElements));
  const bool aligned = IsQuadAligned(static_cast<const Weight*>(row.weight)) &&
                       IsQuadAligned(static_cast<const Gradient*>(row.gradient));
#pragma unroll 1
  for (int i = threadIdx.x * kQuad; i < count; i += kUpdateThreads * kQuad) {
    aligned && i + kQuad <= count
        ? UpdateQuad<true, kVariant, Weight, Gradient>(row, c, begin + i, kQuad)
        : UpdateQuad<false, kVariant, Weight, Gradient>(row, c, begin + i, count - i);
  }
}

// One group of threads updates one block.
__global__ void __launch_bounds__(kUpdateThreads, 4)
    Update(const BlockIndex index, const UpdateRow* rows) {
  const BlockPlace place = Locate(index, blockIdx.x);
  const UpdateRow row = rows[place.row];
  const Coefficients c = row.header->next;
  DispatchUpdate<float, __nv_bfloat16, __half>(
      row, c.variant, [&]<Variant kVariant, class Weight, class Gradient>() {
        UpdateBlock<kVariant, Weight, Gradient>(row, c, place.begin);
      });
}

// One group of threads, so that all have read the squares before they are cleared.
__global__ void __launch_bounds__(kDecideThreads) Decide(const DecisionArguments a) {
  const StepReport report = Judge(a.terms, a.ledger->squares);
  __syncthreads();
  if (threadIdx.x == 0) *a.ledger = {.squares = {}, .report = report};
  for (int i = threadIdx.x; i < a.count; i += kDecideThreads) {
    Advance(a.terms, report, a.groups[a.rows[i].group], *a.rows[i].header);
  }
}

}  // namespace

cudaError_t LaunchDecide(const DecisionArguments& arguments, cudaStream_t stream) {
  const auto threads = std::clamp<int64_t>(RoundUp(arguments.count, kWarp), kWarp, kDecideThreads);
  Decide<<<1, static_cast<unsigned>(threads), 0, stream>>>(arguments);
  return cudaGetLastError();
}

cudaError_t LaunchUpdate(const BlockIndex& index, const UpdateRow* rows, cudaStream_t stream) {
  Update<<<static_cast<unsigned>(index.blocks), kUpdateThreads, 0, stream>>>(index, rows);
  return cudaGetLastError();
}

}  // namespace gradweld::cuda
