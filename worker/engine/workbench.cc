#include "worker/engine/workbench.h"

namespace gradweld {

absl::StatusOr<std::unique_ptr<Workbench>> Workbench::Create(DeviceId id, Assignments& table,
                                                             Assignments::Request request,
                                                             Counters& counters) {
  std::unique_ptr<Workbench> bench(new Workbench(counters));
  GW_ASSIGN(bench->device_, Device::Open(id));
  GW_TRY(bench->device_->StepAside());
  request.fence = [device = bench->device_] { return device->MarkOwn(); };
  Assignments::Seat& seat = *(bench->seat_ = table.Assign(std::move(request)));
  GW_ASSIGN(bench->ledger_, seat.memory().Allocate(2 * sizeof(Ledger)));
  Arena::Account& on_host = id.kind == DeviceId::kCpu ? seat.memory() : seat.pinned();
  GW_ASSIGN(bench->skips_, on_host.Allocate(sizeof(uint64_t)));
  bench->kernels_ = Kernels::For(*bench->device_);
  return bench;
}

}  // namespace gradweld
