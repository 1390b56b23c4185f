#include <algorithm>
#include <type_traits>

#include "worker/kernels/cuda/elements.cuh"

namespace gradweld::cuda {
namespace {

constexpr int kUpdateThreads = 128;
// A block is shared by this many groups of threads.
constexpr int kGroupsPerBlock = 4;
constexpr int kGroupElements = kBlockElements / kGroupsPerBlock;
constexpr int kStride = kUpdateThreads * kQuad;
// Asking for more would spill registers, which costs a fifth of the speed.
constexpr int kGroupsPerProcessor = 6;
constexpr int kDecideThreads = 1024;

// Four elements' worth of a row, in registers.
template <bool kWhole, Variant kVariant, class Weight, class Gradient>
struct Elements {
  using Real = Precision<Weight>;
  static constexpr bool kHasMaster = !std::is_same_v<Weight, Real>;
  static constexpr int kMoments = MomentsOf(kVariant);

  __device__ static Real* Plane(const UpdateRow& row, int plane) {
    return static_cast<Real*>(row.planes[plane]);
  }

  __device__ void Load(const UpdateRow& row, int64_t at, int left = kQuad) {
    gradients = LoadQuad<kWhole>(static_cast<const Gradient*>(row.gradient) + at, left);
    weights = LoadQuad<kWhole>(static_cast<const Weight*>(row.weight) + at, left);
    if constexpr (kHasMaster) masters = LoadQuad<true>(Plane(row, kMasterPlane) + at);
    for (int m = 0; m < kMoments; ++m) moments[m] = LoadQuad<true>(Plane(row, m) + at);
  }

  __device__ void Update(const Coefficients<Real>& c) {
    for (int i = 0; i < kQuad; ++i) {
      Real weight = weights.at[i];
      if constexpr (kHasMaster)
        weight = RefreshMaster<Real>(masters.at[i], Weight(masters.at[i]), weight);
      ApplyRule<kVariant, Real, Real>(c, gradients.at[i], weight, moments[0].at[i],
                                      moments[1].at[i], moments[2].at[i]);
      masters.at[i] = weight;
      weights.at[i] = Weight(weight);
    }
  }

  __device__ void Store(const UpdateRow& row, int64_t at, int left = kQuad) const {
    for (int m = 0; m < kMoments; ++m) StoreQuad<true>(moments[m], Plane(row, m) + at);
    if constexpr (kHasMaster) StoreQuad<true>(masters, Plane(row, kMasterPlane) + at);
    StoreQuad<kWhole>(weights, static_cast<Weight*>(row.weight) + at, left);
  }

  Quad<Gradient> gradients;
  Quad<Weight> weights;
  Quad<Real> masters;
  Quad<Real> moments[kMaxMoments];
};

template <Variant kVariant, class Weight, class Gradient>
__device__ void UpdateSpan(const UpdateRow& row, const Coefficients<Precision<Weight>>& c,
                           int64_t begin) {
  // Each thread has this many quads in flight.
  constexpr int kDepth = std::is_same_v<Weight, double> ? 1 : 2;
  const auto count = static_cast<int>(min(row.count - begin, int64_t{kGroupElements}));
  const int first = threadIdx.x * kQuad;
  if (count == kGroupElements && IsQuadAligned(static_cast<const Weight*>(row.weight)) &&
      IsQuadAligned(static_cast<const Gradient*>(row.gradient))) {
#pragma unroll 1
    for (int i = first; i < kGroupElements; i += kDepth * kStride) {
      Elements<true, kVariant, Weight, Gradient> quads[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) quads[k].Load(row, begin + i + k * kStride);
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        quads[k].Update(c);
        quads[k].Store(row, begin + i + k * kStride);
      }
    }
    return;
  }
#pragma unroll 1
  for (int i = first; i < count; i += kStride) {
    Elements<false, kVariant, Weight, Gradient> quad;
    quad.Load(row, begin + i, count - i);
    quad.Update(c);
    quad.Store(row, begin + i, count - i);
  }
}

template <Variant kVariant, class Weight, class Gradient>
__global__ void __launch_bounds__(kUpdateThreads, kGroupsPerProcessor)
    Update(const BlockIndex index, const UpdateRow* rows) {
  const BlockPlace place = Locate(index, blockIdx.x / kGroupsPerBlock);
  const UpdateRow row = rows[place.row];
  const auto c = row.header->For<Precision<Weight>>();
  if (row.header->skipped) return;
  UpdateSpan<kVariant, Weight, Gradient>(
      row, c, place.begin + blockIdx.x % kGroupsPerBlock * kGroupElements);
}

// One group of threads, so that all have read the squares before they are cleared.
__global__ void __launch_bounds__(kDecideThreads) Decide(const DecisionArguments a) {
  const StepReport report = Judge(a.terms, a.ledger->squares);
  __syncthreads();
  if (threadIdx.x == 0) {
    *a.ledger = {.squares = {}, .report = report};
    if (report.skipped != 0) ++*a.skips;
  }
  for (int i = threadIdx.x; i < a.count; i += kDecideThreads) {
    Advance(a.terms, report, a.groups[a.rows[i].group], a.rows[i].wide, *a.rows[i].header);
  }
}

}  // namespace

cudaError_t LaunchDecide(const DecisionArguments& arguments, cudaStream_t stream) {
  const auto threads = std::clamp<int64_t>(RoundUp(arguments.count, kWarp), kWarp, kDecideThreads);
  Decide<<<1, static_cast<unsigned>(threads), 0, stream>>>(arguments);
  return cudaGetLastError();
}

cudaError_t LaunchUpdate(UpdateKind kind, const BlockIndex& index, const UpdateRow* rows,
                         cudaStream_t stream) {
  const auto groups = static_cast<unsigned>(index.blocks * kGroupsPerBlock);
  DispatchUpdate<double, float, __nv_bfloat16, __half>(
      kind, [&]<Variant kVariant, class Weight, class Gradient>() {
        Update<kVariant, Weight, Gradient><<<groups, kUpdateThreads, 0, stream>>>(index, rows);
      });
  return cudaGetLastError();
}

}  // namespace gradweld::cuda
