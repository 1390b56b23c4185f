#include "worker/kernels/cuda/table_uploader.h"

#include <algorithm>
#include <bit>

namespace gradweld::cuda {
namespace {

// Allocating waits for the GPU, so slots are made all at once. With all of them in use the host is
// over twenty steps ahead, and waiting for the oldest costs the GPU nothing.
constexpr int kSlots = 64;
constexpr int64_t kLeastSlotBytes = 16 << 10;

}  // namespace

absl::StatusOr<std::vector<const void*>> TableUploader::Upload(
    std::initializer_list<std::span<const std::byte>> tables) {
  int64_t size = 0;
  for (const auto table : tables) size += RoundUp(std::ssize(table), kCacheLine);
  if (size > slot_bytes_) GW_TRY(Grow(size));

  slot_ = (slot_ + 1) % kSlots;
  GW_TRY(CudaStatus(cudaEventSynchronize(passed_[slot_]), "waiting for the GPU"));
  const int64_t start = slot_ * slot_bytes_;
  std::vector<const void*> places;
  int64_t at = start;
  for (const auto table : tables) {
    std::ranges::copy(table, host_.data() + at);
    places.push_back(uploaded_.data() + at);
    at += RoundUp(std::ssize(table), kCacheLine);
  }
  GW_TRY(device_.Copy(uploaded_.data() + start, host_.data() + start, size));
  return places;
}

absl::Status TableUploader::Launched(cudaError_t result) {
  GW_TRY(CudaStatus(result, "launching a kernel"));
  return CudaStatus(cudaEventRecord(passed_[slot_], device_.stream()), "recording an event");
}

absl::Status TableUploader::Grow(int64_t size) {
  while (passed_.size() < kSlots) {
    cudaEvent_t event = nullptr;
    GW_TRY(CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event"));
    passed_.push_back(event);
  }
  GW_TRY(device_.Synchronize());
  const auto bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(size, kLeastSlotBytes)));
  slot_bytes_ = 0;
  GW_ASSIGN(host_, device_.AllocateStaging(kSlots * bytes));
  GW_ASSIGN(uploaded_, device_.Allocate(kSlots * bytes));
  slot_bytes_ = bytes;
  return absl::OkStatus();
}

TableUploader::~TableUploader() {
  for (cudaEvent_t event : passed_) cudaEventDestroy(event);
}

}  // namespace gradweld::cuda
