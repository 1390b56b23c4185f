#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "common/device/checksum.h"
#include "common/device/strided_copy.h"

namespace gradweld {

cudaError_t LaunchChecksums(std::span<const ChecksumRow> rows, cudaStream_t stream);
cudaError_t LaunchCopies(std::span<const CopyRow> rows, cudaStream_t stream);
cudaError_t LaunchStridedCopy(const StridedCopy& copy, cudaStream_t stream);

}  // namespace gradweld
