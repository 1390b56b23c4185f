#include "worker/engine/workbench.h"

namespace gradweld {

absl::StatusOr<std::unique_ptr<Workbench>> Workbench::Create(DeviceId id, Counters& counters) {
  std::unique_ptr<Workbench> bench(new Workbench(counters));
  GW_ASSIGN(bench->device_, Device::Open(id));
  GW_ASSIGN(bench->ledger_, bench->device_->Allocate(sizeof(Ledger)));
  bench->kernels_ = Kernels::For(*bench->device_);
  return bench;
}

absl::StatusOr<float*> Workbench::Scratch(int64_t elements) {
  if (const int64_t size = elements * SizeOf(DType::kFloat32); size > scratch_.size()) {
    GW_ASSIGN(scratch_, device_->Allocate(size));
    held_.Set(size);
  }
  return scratch_.as<float>();
}

}  // namespace gradweld
