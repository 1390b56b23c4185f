#include "common/device/cuda_device.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "common/core/text.h"
#include "common/device/launches.h"

namespace gradweld {
namespace {

// The runtime cannot tell "device 0" from "no device yet", and setting device 0 would create a
// context there. The driver can. It is looked up, not linked, so that hosts without one work.
template <class Function>
Function* DriverFunction(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

template <class Free>
Buffer Own(void* data, int64_t size, int index, Free free) {
  return {data, size, [index, free = std::move(free)](std::byte* allocation) {
            const ScopedCudaDevice scope(index);
            free(allocation);
          }};
}

Buffer OwnStream(cudaStream_t stream, int index) {
  return Own(stream, 0, index,
             [](void* own) { cudaStreamDestroy(static_cast<cudaStream_t>(own)); });
}

}  // namespace

absl::Status CudaStatus(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Otherwise the next launch would report this error as its own.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed while ", doing, ": ", cudaGetErrorString(error))};
}

ScopedCudaDevice::ScopedCudaDevice(int index) {
  static auto* const get_context = DriverFunction<int(void**)>("cuCtxGetCurrent");
  if (get_context != nullptr) get_context(&previous_context_);
  cudaSetDevice(index);
}

ScopedCudaDevice::~ScopedCudaDevice() {
  static auto* const set_context = DriverFunction<int(void*)>("cuCtxSetCurrent");
  if (previous_context_ != nullptr) set_context(previous_context_);
}

absl::StatusOr<std::unique_ptr<Device>> CudaDevice::Open(int index) {
  int count = 0;
  GW_TRY(CudaStatus(cudaGetDeviceCount(&count), "looking for a GPU"));
  if (index >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no cuda:", index, "; the last GPU here is cuda:", count - 1));
  }
  return std::make_unique<CudaDevice>(index);
}

std::optional<DeviceId> CudaDevice::InUse() {
  static auto* const get_device = DriverFunction<int(int*)>("cuCtxGetDevice");
  DeviceId id{.kind = DeviceId::kCuda};
  return get_device != nullptr && get_device(&id.index) == 0 ? std::optional(id) : std::nullopt;
}

absl::StatusOr<MemoryInfo> CudaDevice::Memory() {
  const ScopedCudaDevice scope(index_);
  size_t free = 0;
  size_t total = 0;
  GW_TRY(CudaStatus(cudaMemGetInfo(&free, &total), "measuring memory"));
  return MemoryInfo{.total = static_cast<int64_t>(total), .free = static_cast<int64_t>(free)};
}

absl::StatusOr<Buffer> CudaDevice::Allocate(int64_t size) {
  if (size == 0) return Buffer();
  const ScopedCudaDevice scope(index_);
  const std::string doing = "allocating " + FormatExactBytes(size);
  void* data = nullptr;
  GW_TRY(CudaStatus(cudaMalloc(&data, size), doing.c_str()));
  Buffer buffer = Own(data, size, index_, cudaFree);
  GW_TRY(ZeroNow(buffer.data(), size));
  return buffer;
}

// On a stream of its own, since the trainer's may be busy for longer than a lease.
absl::Status CudaDevice::ZeroNow(std::byte* data, int64_t size) {
  const ScopedCudaDevice scope(index_);
  const char* const doing = "clearing memory";
  cudaStream_t aside = nullptr;
  GW_TRY(CudaStatus(cudaStreamCreateWithFlags(&aside, cudaStreamNonBlocking), doing));
  const absl::Cleanup destroy = [aside] { cudaStreamDestroy(aside); };
  GW_TRY(CudaStatus(cudaMemsetAsync(data, 0, size, aside), doing));
  return CudaStatus(cudaStreamSynchronize(aside), doing);
}

absl::StatusOr<Buffer> CudaDevice::AllocateBriefly(int64_t size) {
  const ScopedCudaDevice scope(index_);
  const char* const doing = "allocating a tensor's copy";
  cudaStream_t created = nullptr;
  GW_TRY(CudaStatus(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), doing));
  const Buffer stream = OwnStream(created, index_);
  void* data = nullptr;
  GW_TRY(CudaStatus(cudaMallocAsync(&data, size, created), doing));
  Buffer buffer = Own(data, size, index_,
                      [stream](void* own) { cudaFreeAsync(own, stream.as<CUstream_st>()); });
  GW_TRY(CudaStatus(cudaStreamSynchronize(created), doing));
  return buffer;
}

// Unlike cudaMallocHost's, this is on huge pages, which the host's cores read faster.
absl::StatusOr<Buffer> CudaDevice::AllocateStaging(int64_t size) {
  GW_ASSIGN(const Buffer memory, AllocateHost(size));
  GW_ASSIGN(Buffer pin, Pin(BytesOf(memory.data(), size)));
  return Buffer(memory.data(), size, [memory, pin](std::byte* /*data*/) mutable { pin = {}; });
}

absl::StatusOr<Buffer> CudaDevice::Pin(Bytes memory) {
  const ScopedCudaDevice scope(index_);
  const std::string doing = "pinning " + FormatExactBytes(std::ssize(memory));
  GW_TRY(CudaStatus(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable),
                    doing.c_str()));
  return Own(memory.data(), std::ssize(memory), index_, cudaHostUnregister);
}

absl::StatusOr<std::string> CudaDevice::Export(const Buffer& memory) {
  const ScopedCudaDevice scope(index_);
  cudaIpcMemHandle_t handle;
  GW_TRY(CudaStatus(cudaIpcGetMemHandle(&handle, memory.data()), "sharing memory"));
  return std::string(handle.reserved, sizeof handle.reserved);
}

absl::StatusOr<Buffer> CudaDevice::Import(const std::string& name, int64_t size) {
  const ScopedCudaDevice scope(index_);
  cudaIpcMemHandle_t handle{};
  name.copy(handle.reserved, sizeof handle.reserved);
  void* data = nullptr;
  GW_TRY(CudaStatus(cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess),
                    "opening a worker's memory"));
  return Own(data, size, index_, cudaIpcCloseMemHandle);
}

absl::Status CudaDevice::Adopt(uint64_t cuda_stream) {
  auto* const next = reinterpret_cast<cudaStream_t>(cuda_stream);
  if (next == stream_) return absl::OkStatus();
  const ScopedCudaDevice scope(index_);
  const char* const doing = "changing streams";
  cudaEvent_t event = nullptr;
  GW_TRY(CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), doing));
  const absl::Cleanup destroy = [event] { cudaEventDestroy(event); };
  GW_TRY(CudaStatus(cudaEventRecord(event, stream_), doing));
  GW_TRY(CudaStatus(cudaStreamWaitEvent(next, event), doing));
  stream_ = next;
  return absl::OkStatus();
}

absl::Status CudaDevice::StepAside() {
  const ScopedCudaDevice scope(index_);
  // Its kernels are short, and should not queue behind a forward pass.
  int least = 0;
  int greatest = 0;
  cudaStream_t created = nullptr;
  const char* const doing = "making a stream";
  GW_TRY(CudaStatus(cudaDeviceGetStreamPriorityRange(&least, &greatest), doing));
  GW_TRY(
      CudaStatus(cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, greatest), doing));
  own_stream_ = OwnStream(created, index_);
  stream_ = created;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> CudaDevice::LastingQueue() {
  static std::mutex mutex;
  static auto* const keepers = new std::map<int, CudaDevice>;
  const std::lock_guard lock(mutex);
  CudaDevice& keeper = keepers->try_emplace(index_, index_).first->second;
  if (keeper.stream() == nullptr) GW_TRY(keeper.StepAside());
  return reinterpret_cast<uintptr_t>(keeper.stream());
}

absl::StatusOr<Marker> CudaDevice::Mark(uint64_t cuda_stream) const {
  const ScopedCudaDevice scope(index_);
  auto* const stream = reinterpret_cast<cudaStream_t>(cuda_stream);
  const char* const doing = "waiting for the caller's stream";
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  GW_TRY(CudaStatus(cudaStreamIsCapturing(stream, &capture), doing));
  if (capture != cudaStreamCaptureStatusNone) {
    return absl::FailedPreconditionError("it cannot be captured in a CUDA graph");
  }
  cudaEvent_t created = nullptr;
  GW_TRY(CudaStatus(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), doing));
  const Buffer event =
      Own(created, 0, index_, [](void* own) { cudaEventDestroy(static_cast<cudaEvent_t>(own)); });
  GW_TRY(CudaStatus(cudaEventRecord(created, stream), doing));
  return [event, doing, index = index_]() -> absl::StatusOr<bool> {
    const ScopedCudaDevice current(index);
    const cudaError_t state = cudaEventQuery(event.as<CUevent_st>());
    if (state == cudaErrorNotReady) return false;
    GW_TRY(CudaStatus(state, doing));
    return true;
  };
}

absl::StatusOr<Marker> CudaDevice::MarkOwn() const {
  return Mark(reinterpret_cast<uintptr_t>(stream()));
}

absl::StatusOr<Ticket> CudaDevice::Signal() {
  static auto* const write =
      DriverFunction<int(cudaStream_t, void*, uint64_t, unsigned)>("cuStreamWriteValue64_v2");
  if (passed_.size() == 0) {
    GW_ASSIGN(passed_, AllocateStaging(sizeof(Ticket)));
  }
  const ScopedCudaDevice scope(index_);
  // The driver's error codes are the runtime's.
  GW_TRY(CudaStatus(static_cast<cudaError_t>(write(stream_, passed_.data(), signalled_ + 1, 0)),
                    "marking its queue"));
  return ++signalled_;
}

bool CudaDevice::Passed(Ticket ticket) const {
  return std::atomic_ref(*passed_.as<Ticket>()).load(std::memory_order_acquire) >= ticket;
}

// Asking takes a lock that the trainer needs for every launch.
absl::Status CudaDevice::Health() const {
  const auto now = std::chrono::steady_clock::now();
  if (now < healthy_until_.load()) return absl::OkStatus();
  healthy_until_ = now + std::chrono::milliseconds(100);
  const ScopedCudaDevice scope(index_);
  const cudaError_t state = cudaStreamQuery(stream_);
  return CudaStatus(state == cudaErrorNotReady ? cudaSuccess : state, "running queued work");
}

// A copy engine takes microseconds for each row, so many small ones go to one kernel. A few do not,
// since a kernel may have to wait for the trainer's.
absl::Status CudaDevice::CopyAll(std::span<const CopyRow> rows) {
  constexpr int kManyRows = 12;
  const auto is_small = [](const CopyRow& row) { return row.size <= 64 << 10; };
  const bool gathers = std::ranges::count_if(rows, is_small) >= kManyRows;
  const ScopedCudaDevice scope(index_);
  small_rows_.clear();
  for (const CopyRow& row : rows) {
    if (gathers && is_small(row)) {
      small_rows_.push_back(row);
    } else {
      GW_TRY(CudaStatus(cudaMemcpyAsync(row.to, row.from, row.size, cudaMemcpyDefault, stream_),
                        "copying"));
    }
  }
  return gathers ? CudaStatus(LaunchCopies(small_rows_, stream_), "copying") : absl::OkStatus();
}

absl::Status CudaDevice::Copy(void* to, const void* from, int64_t size) {
  const ScopedCudaDevice scope(index_);
  return CudaStatus(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_), "copying");
}

absl::Status CudaDevice::CopyStrided(const StridedCopy& copy) {
  const ScopedCudaDevice scope(index_);
  return CudaStatus(LaunchStridedCopy(copy, stream_), "copying");
}

absl::Status CudaDevice::AddChecksums(std::span<const ChecksumRow> rows) {
  const ScopedCudaDevice scope(index_);
  return CudaStatus(LaunchChecksums(rows, stream_), "taking checksums");
}

absl::Status CudaDevice::Synchronize() {
  const ScopedCudaDevice scope(index_);
  return CudaStatus(cudaStreamSynchronize(stream_), "waiting for the GPU");
}

}  // namespace gradweld
