#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "worker/kernels/kernels.h"

namespace gradweld {

// Kernels that use the best instruction set of the processor they run on.
std::unique_ptr<Kernels> MakeCpuKernels();

// The Highway targets that are compiled in and that this processor has, best first.
std::vector<int64_t> CpuKernelTargets();

}  // namespace gradweld
