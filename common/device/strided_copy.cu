#include <algorithm>

#include "common/device/launches.h"

namespace gradweld {
namespace {

// No tensor within the size limit has more that are longer than 1.
constexpr int kMaxDimensions = 48;
constexpr int kThreads = 256;

struct Walk {
  StridedCopy::Dimension dimensions[kMaxDimensions];
  int rank;
  int64_t count;
  bool packs;
};

template <class Element>
__global__ void Move(Element* packed, std::byte* strided, const Walk walk) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < walk.count; i += step) {
    int64_t rest = i;
    std::byte* place = strided;
    for (int d = walk.rank - 1; d >= 0; --d) {
      place += rest % walk.dimensions[d].count * walk.dimensions[d].stride;
      rest /= walk.dimensions[d].count;
    }
    Element& element = *reinterpret_cast<Element*>(place);
    walk.packs ? packed[i] = element : element = packed[i];
  }
}

}  // namespace

cudaError_t LaunchStridedCopy(const StridedCopy& copy, cudaStream_t stream) {
  Walk walk{.rank = 0, .count = 1, .packs = copy.packs};
  for (const StridedCopy::Dimension& dimension : copy.dimensions) {
    walk.dimensions[walk.rank++] = dimension;
    walk.count *= dimension.count;
  }
  const auto groups = static_cast<unsigned>(std::min<int64_t>(walk.count / kThreads + 1, 4096));
  const auto launch = [&](auto element) {
    if (copy.element_bytes != sizeof element) return;
    Move<<<groups, kThreads, 0, stream>>>(reinterpret_cast<decltype(element)*>(copy.packed),
                                          copy.strided, walk);
  };
  launch(uint8_t{});
  launch(uint16_t{});
  launch(uint32_t{});
  launch(uint64_t{});
  launch(uint4{});
  return cudaGetLastError();
}

}  // namespace gradweld
