#include <algorithm>

#include "worker/kernels/cuda/elements.cuh"

namespace gradweld::cuda {
namespace {

constexpr int kThreads = 256;

template <class Narrow, class Wide, Reduction kReduction>
__global__ void Combine(const CombineArguments a) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= a.count) return;
  const auto load = [&](const Operand& operand) {
    return operand.wide ? reinterpret_cast<const Wide*>(operand.data)[i]
                        : static_cast<Wide>(reinterpret_cast<const Narrow*>(operand.data)[i]);
  };
  Wide total = 0;
  for (int next = 0; next < a.sources;) {
    const bool is_first = next == 0;
    Wide host = load(a.operands[next]);
    for (++next; next < a.sources && !a.operands[next].opens_host; ++next) {
      host = Reduce<Wide, kReduction>(host, load(a.operands[next]));
    }
    total = is_first ? host : Reduce<Wide, kReduction>(total, host);
  }
  if (a.arithmetic.partial) {
    reinterpret_cast<Wide*>(a.out)[i] = total;
    return;
  }
  if (a.arithmetic.reduction == Reduction::kAvg) {
    total /= static_cast<Wide>(a.arithmetic.ranks);
  } else if (a.arithmetic.scale != 1) {
    total *= static_cast<Wide>(a.arithmetic.scale);
  }
  reinterpret_cast<Narrow*>(a.out)[i] = static_cast<Narrow>(total);
}

}  // namespace

cudaError_t LaunchCombine(const CombineArguments& arguments, cudaStream_t stream) {
  const auto groups = static_cast<unsigned>(RoundUp(arguments.count, kThreads) / kThreads);
  DispatchTypes<__nv_bfloat16, __half>(arguments.arithmetic, [&]<class Narrow, class Wide>() {
    DispatchReduction<Wide>(arguments.arithmetic, [&]<Reduction kReduction>() {
      Combine<Narrow, Wide, kReduction><<<groups, kThreads, 0, stream>>>(arguments);
    });
  });
  return cudaGetLastError();
}

}  // namespace gradweld::cuda
