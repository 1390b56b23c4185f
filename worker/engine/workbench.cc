#include "worker/engine/workbench.h"

namespace gradweld {

absl::StatusOr<std::unique_ptr<Workbench>> Workbench::Create(DeviceId id, Counters& counters) {
  std::unique_ptr<Workbench> bench(new Workbench(counters));
  GW_ASSIGN(bench->device_, Device::Open(id));
  GW_ASSIGN(bench->ledger_, bench->device_->Allocate(2 * sizeof(Ledger)));
  GW_ASSIGN(bench->skips_, bench->device_->AllocateStaging(sizeof(uint64_t)));
  *bench->skips() = 0;
  bench->kernels_ = Kernels::For(*bench->device_);
  return bench;
}

absl::StatusOr<std::byte*> Workbench::Scratch(int64_t size) {
  if (size > scratch_.size()) {
    GW_ASSIGN(scratch_, device_->Allocate(size));
    held_.Set(size);
  }
  return scratch_.data();
}

}  // namespace gradweld
