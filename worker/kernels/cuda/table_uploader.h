#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "common/device/cuda_device.h"

namespace gradweld::cuda {

// Copies a launch's tables to the GPU without waiting for it. The host may be many steps ahead, so
// each upload takes a slot that stays its own until the GPU is past the launch.
class TableUploader {
 public:
  explicit TableUploader(CudaDevice& device) : device_(device) {}
  ~TableUploader();

  // Returns where each table will be, for the launch that must come next.
  absl::StatusOr<std::vector<const void*>> Upload(
      std::initializer_list<std::span<const std::byte>> tables);
  // Call after that launch, with its result.
  absl::Status Launched(cudaError_t result);

 private:
  absl::Status Grow(int64_t size);

  CudaDevice& device_;
  Buffer host_;
  Buffer uploaded_;
  int64_t slot_bytes_ = 0;
  int slot_ = 0;
  std::vector<cudaEvent_t> passed_;  // For each slot.
};

}  // namespace gradweld::cuda
