#pragma once

// Marks a function that is compiled for both the host and CUDA devices.
#ifdef __CUDACC__
#define GW_PORTABLE __host__ __device__ inline
#else
#define GW_PORTABLE inline
#endif
