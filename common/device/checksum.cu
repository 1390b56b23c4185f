#include <algorithm>

#include "common/device/launches.h"

namespace gradweld {
namespace {

constexpr int kThreads = 256;
constexpr int kGroupsPerRow = 32;

// As many rows as a launch's arguments have room for.
struct Batch {
  ChecksumRow rows[128];
};

__global__ void Checksum(const __grid_constant__ Batch batch) {
  const ChecksumRow row = batch.rows[blockIdx.y];
  const int64_t aligned = reinterpret_cast<uintptr_t>(row.data) % 8 == 0 ? row.size / 8 : 0;
  unsigned long long sum = 0;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; 8 * i < row.size;
       i += kGroupsPerRow * kThreads) {
    sum += ChecksumTerm(i < aligned ? reinterpret_cast<const uint64_t*>(row.data)[i]
                                    : WordAt(row.data, row.size, i),
                        i);
  }
  for (int half = warpSize / 2; half > 0; half /= 2) sum += __shfl_xor_sync(~0U, sum, half);
  if (threadIdx.x % warpSize == 0 && sum != 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(row.total), sum);
  }
}

}  // namespace

cudaError_t LaunchChecksums(std::span<const ChecksumRow> rows, cudaStream_t stream) {
  while (!rows.empty()) {
    Batch batch{};
    const size_t count = std::min(rows.size(), std::size(batch.rows));
    std::copy_n(rows.begin(), count, batch.rows);
    Checksum<<<dim3(kGroupsPerRow, count), kThreads, 0, stream>>>(batch);
    rows = rows.subspan(count);
  }
  return cudaGetLastError();
}

}  // namespace gradweld
