#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <vector>

#include "common/device/device.h"

namespace gradweld {

absl::Status CudaStatus(cudaError_t error, const char* doing);

// Makes a GPU current on this thread and puts the previous one back, since the thread may be the
// trainer's own.
class ScopedCudaDevice {
 public:
  explicit ScopedCudaDevice(int index);
  ~ScopedCudaDevice();

 private:
  void* previous_context_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(int index);
  static std::optional<DeviceId> InUse();
  explicit CudaDevice(int index) : index_(index) {}

  DeviceId id() const override { return {DeviceId::kCuda, index_}; }
  absl::StatusOr<MemoryInfo> Memory() override;
  absl::StatusOr<Buffer> Allocate(int64_t size) override;
  absl::StatusOr<Buffer> AllocateBriefly(int64_t size) override;
  absl::StatusOr<Buffer> AllocateStaging(int64_t size) override;
  absl::StatusOr<Buffer> Pin(Bytes memory) override;
  absl::Status ZeroNow(std::byte* data, int64_t size) override;
  absl::StatusOr<std::string> Export(const Buffer& memory) override;
  absl::StatusOr<Buffer> Import(const std::string& name, int64_t size) override;
  absl::Status Adopt(uint64_t cuda_stream) override;
  absl::Status StepAside() override;
  absl::StatusOr<uint64_t> LastingQueue() override;
  absl::StatusOr<Marker> Mark(uint64_t cuda_stream) const override;
  absl::StatusOr<Marker> MarkOwn() const override;
  absl::StatusOr<Ticket> Signal() override;
  bool Passed(Ticket ticket) const override;
  absl::Status Health() const override;
  absl::Status CopyAll(std::span<const CopyRow> rows) override;
  absl::Status Copy(void* to, const void* from, int64_t size) override;
  absl::Status CopyStrided(const StridedCopy& copy) override;
  absl::Status AddChecksums(std::span<const ChecksumRow> rows) override;
  absl::Status Synchronize() override;

  cudaStream_t stream() const { return stream_; }

 private:
  const int index_;
  std::atomic<cudaStream_t> stream_ = nullptr;
  Buffer own_stream_;
  Buffer passed_;  // A Ticket, in pinned memory.
  Ticket signalled_ = 0;
  mutable std::atomic<std::chrono::steady_clock::time_point> healthy_until_{};
  std::vector<CopyRow> small_rows_;
};

}  // namespace gradweld
