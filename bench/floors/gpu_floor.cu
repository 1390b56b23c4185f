#include <cuda_bf16.h>

#include <cstdlib>

#include "floor.h"

namespace {

constexpr int kThreads = 256;

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::cerr << cudaGetErrorString(error) << '\n';
  std::exit(1);
}

__device__ int64_t ThreadNumber() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
unsigned GroupsFor(int64_t threads) { return (threads + kThreads - 1) / kThreads; }

template <class T>
__global__ void Fill(Four<T>* array, int64_t count) {
  const int64_t i = ThreadNumber();
  for (int k = 0; i < count && k < 4; ++k) array[i].at[k] = T(0.37F * ((4 * i + k) % 977 + 1));
}

template <class T>
Four<T>* NewArray(int64_t count) {
  Four<T>* array = nullptr;
  Check(cudaMalloc(&array, count * sizeof *array));
  Fill<<<GroupsFor(count), kThreads>>>(array, count);
  return array;
}

template <class T>
__global__ void Squares(const Four<T>* gradient, int64_t count, float* total) {
  float own = 0;
#pragma unroll 8
  for (int64_t i = ThreadNumber(); i < count; i += int64_t{gridDim.x} * kThreads) {
    const Four<T> g = gradient[i];
    for (const float value : g.at) own += value * value;
  }
  for (int half = 16; half > 0; half /= 2) own += __shfl_down_sync(~0U, own, half);
  if (threadIdx.x % 32 == 0) atomicAdd(total, own);
}

template <class T>
__global__ void Update(const Four<T>* gradient, Four<T>* narrow, Four<float>* wide,
                       Four<float>* first, Four<float>* second, int64_t count, const float* total) {
  const int64_t i = ThreadNumber();
  if (i >= count) return;
  Four<T> g = gradient[i];
  Four<float> w = wide[i], m = first[i], v = second[i];
  const float factor = rsqrtf(*total);
  for (int k = 0; k < 4; ++k) {
    const float x = float(g.at[k]) * factor;
    m.at[k] += 0.1F * (x - m.at[k]);
    v.at[k] += 0.001F * (x * x - v.at[k]);
    w.at[k] = w.at[k] * 0.99999F - 1e-3F * m.at[k] / (sqrtf(v.at[k]) + 1e-8F);
    g.at[k] = T(w.at[k]);
  }
  wide[i] = w, first[i] = m, second[i] = v;
  if (sizeof(T) == 2) narrow[i] = g;
}

template <class T>
void Measure(const Job& job) {
  const int64_t count = job.elements / 4;
  Four<T>* gradient = NewArray<T>(count);
  Four<T>* narrow = NewArray<T>(job.mixed ? count : 1);
  Four<float>* wide = NewArray<float>(count);
  Four<float>* first = NewArray<float>(count);
  Four<float>* second = NewArray<float>(count);
  auto* total = reinterpret_cast<float*>(NewArray<float>(1));
  PrintMedian([&] {
    if (job.clips) Squares<<<1024, kThreads>>>(gradient, count, total);
    Update<<<GroupsFor(count), kThreads>>>(gradient, narrow, wide, first, second, count, total);
    Check(cudaDeviceSynchronize());
  });
}

}  // namespace

int main(int argc, char** argv) {
  const std::optional<Job> job = Job::Parse(argc, argv);
  if (!job) return 2;
  job->mixed ? Measure<__nv_bfloat16>(*job) : Measure<float>(*job);
}
