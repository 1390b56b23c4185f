#include "common/transport/tensor_link.h"

#include "common/transport/ipc.h"

namespace gradweld {
namespace {

// The GPU copies straight to and from shared rings, if they can be pinned.
absl::StatusOr<Staging> ThroughHost(Link& link, Device& device, Arena::Account& pinned) {
  Staging staging{.transport = link.transport(), .window = link.window()};
  if (Rings* const rings = link.rings(); rings != nullptr) {
    const int64_t reach = rings->capacity() + link.window();
    const absl::StatusOr<Buffer> outgoing = device.Pin(BytesOf(rings->outgoing(), reach));
    const absl::StatusOr<Buffer> incoming = device.Pin(BytesOf(rings->incoming(), reach));
    if (outgoing.ok() && incoming.ok()) {
      staging.berths = RingBerths(*rings, *outgoing, *incoming, 1);
      return staging;
    }
  }
  GW_ASSIGN(Buffer slots, pinned.Allocate(kSlots * link.window()));
  staging.buffer_bytes = slots.size();
  staging.berths = SlotBerths(link, std::move(slots));
  return staging;
}

absl::StatusOr<Staging> WithLanding(absl::StatusOr<Staging> staging, Arena::Account& memory) {
  GW_TRY(staging.status());
  GW_ASSIGN(staging->landing, memory.Allocate(staging->window));
  staging->buffer_bytes += staging->window;
  return staging;
}

}  // namespace

Task TensorLink::OpenAtRank(Device& device, DeviceId::Kind lanes_kind, Arena::Account& pinned) {
  const bool on_gpu = device.id().kind == DeviceId::kCuda;
  if (lanes_kind == DeviceId::kCuda && host_->lends()) co_return ShareQueue(device);
  GW_CO_TRY(device.StepAside());
  std::optional<Staging> ipc;
  Device* const gpu = on_gpu ? &device : nullptr;
  if (lanes_kind == DeviceId::kCuda) GW_CO_TRY(co_await RequestIpc(*host_, gpu, &ipc));
  if (ipc) co_return Stage(device, *std::move(ipc));
  co_return on_gpu ? Stage(device, ThroughHost(*host_, device, pinned)) : absl::OkStatus();
}

Task TensorLink::OpenAtLane(Device& device, Arena::Account& memory, Arena::Account& pinned,
                            int ranks, int64_t most_ipc_scale) {
  constexpr int64_t kMostIpcBytesOfLane = 384 << 20;
  if (device.id().kind == DeviceId::kCpu) co_return absl::OkStatus();
  if (host_->lends()) co_return ShareQueue(device);
  const Arena& arena = memory.arena();
  const int64_t bytes = std::min(arena.budget() / arena.pools() / 32, kMostIpcBytesOfLane) / ranks;
  std::optional<Staging> ipc;
  GW_CO_TRY(co_await OfferIpc(*host_, device, memory, bytes, most_ipc_scale, &ipc));
  if (ipc) co_return Stage(device, *std::move(ipc));
  co_return Stage(device, WithLanding(ThroughHost(*host_, device, pinned), memory));
}

absl::Status TensorLink::ShareQueue(Device& device) {
  staged_ = MakeSharedQueueLink(*host_, device);
  shares_queue_ = true;
  return absl::OkStatus();
}

absl::Status TensorLink::Stage(Device& device, absl::StatusOr<Staging> staging) {
  GW_TRY(staging.status());
  staged_ = MakeStagedLink(*host_, device, *std::move(staging));
  return absl::OkStatus();
}

}  // namespace gradweld
