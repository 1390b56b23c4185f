#pragma once

#include <cuda_runtime_api.h>

#include "common/device/strided_copy.h"

namespace gradweld {

cudaError_t LaunchStridedCopy(const StridedCopy& copy, cudaStream_t stream);

}  // namespace gradweld
