#include "worker/kernels/kernels.h"

#include "worker/kernels/cpu/cpu_kernels.h"

#ifdef GRADWELD_CUDA
#include "worker/kernels/cuda/cuda_kernels.h"
#endif

namespace gradweld {

std::unique_ptr<Kernels> Kernels::For([[maybe_unused]] Device& device) {
#ifdef GRADWELD_CUDA
  if (device.id().kind == DeviceId::kCuda) return MakeCudaKernels(static_cast<CudaDevice&>(device));
#endif
  return MakeCpuKernels();
}

}  // namespace gradweld
