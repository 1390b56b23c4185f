#pragma once

#include <memory>

#include "common/device/cuda_device.h"
#include "worker/kernels/kernels.h"

namespace gradweld {

// Each call is one upload and one launch for any number of rows (in Update, for each kind of row),
// and does not wait for the GPU.
std::unique_ptr<Kernels> MakeCudaKernels(CudaDevice& device);

}  // namespace gradweld
