#include <algorithm>

#include "common/device/launches.h"

namespace gradweld {
namespace {

constexpr int kThreads = 256;

// As many rows as a launch's arguments have room for.
struct Batch {
  CopyRow rows[160];
};

__global__ void CopyRows(const __grid_constant__ Batch batch) {
  const CopyRow row = batch.rows[blockIdx.x];
  const bool aligned =
      (reinterpret_cast<uintptr_t>(row.to) | reinterpret_cast<uintptr_t>(row.from)) % 16 == 0;
  const int64_t wide = aligned ? row.size / 16 : 0;
  for (int64_t i = threadIdx.x; i < wide; i += kThreads) {
    reinterpret_cast<uint4*>(row.to)[i] = reinterpret_cast<const uint4*>(row.from)[i];
  }
  for (int64_t i = 16 * wide + threadIdx.x; i < row.size; i += kThreads) row.to[i] = row.from[i];
}

}  // namespace

cudaError_t LaunchCopies(std::span<const CopyRow> rows, cudaStream_t stream) {
  while (!rows.empty()) {
    Batch batch{};
    const size_t count = std::min(rows.size(), std::size(batch.rows));
    std::copy_n(rows.begin(), count, batch.rows);
    CopyRows<<<count, kThreads, 0, stream>>>(batch);
    rows = rows.subspan(count);
  }
  return cudaGetLastError();
}

}  // namespace gradweld
