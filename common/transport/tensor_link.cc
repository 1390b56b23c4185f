#include "common/transport/tensor_link.h"

#include "common/transport/message.h"
#include "common/transport/staged_link.h"

namespace gradweld {
namespace {

// Two processes take turns on a GPU, and each turn costs, so transfers between them are large.
constexpr int64_t kMostIpcScale = 8;

// Each end of a Link to a GPU's lane says this in turn: the rank whether it would use CUDA IPC, the
// lane what memory it offers, and the rank whether it could open that.
struct IpcTerms {
  bool wanted = false;
  std::string memory;
  int64_t scale = 0;

  void Fields(auto& archive) { archive(wanted, memory, scale); }
};

Task Say(Link& link, const IpcTerms& terms) {
  const std::string message = Encode(terms);
  co_return co_await SendMessage(link, message);
}

}  // namespace

Task TensorLink::OpenAtRank(Device& device, DeviceId::Kind lanes_kind, Arena::Account& pinned) {
  const bool on_gpu = device.id().kind == DeviceId::kCuda;
  if (lanes_kind == DeviceId::kCuda && host_->lends()) {
    ShareQueue(device);
    co_return absl::OkStatus();
  }
  if (on_gpu) GW_CO_TRY(device.StepAside());
  if (lanes_kind == DeviceId::kCuda && host_->rings() != nullptr) {
    IpcTerms terms{.wanted = on_gpu};
    GW_CO_TRY(co_await Say(*host_, terms));
    GW_CO_TRY(co_await ReceiveDecoded(*host_, &terms));
    if (terms.wanted) {
      const absl::StatusOr<Buffer> memory = device.Import(terms.memory, IpcBytes(terms.scale));
      terms.wanted = memory.ok();
      if (memory.ok()) staged_ = MakeStagedLink(*host_, device, ThroughIpc(*memory, terms.scale, 0));
      GW_CO_TRY(co_await Say(*host_, terms));
    }
  }
  if (!on_gpu || staged_) co_return absl::OkStatus();
  absl::StatusOr<Staging> staging = ThroughHost(device, pinned);
  if (staging.ok()) staged_ = MakeStagedLink(*host_, device, *std::move(staging));
  co_return staging.status();
}

Task TensorLink::OpenAtLane(Device& device, Arena::Account& memory, Arena::Account& pinned,
                            int64_t ipc_bytes) {
  if (device.id().kind == DeviceId::kCpu) co_return absl::OkStatus();
  if (host_->lends()) {
    ShareQueue(device);
    co_return absl::OkStatus();
  }
  if (host_->rings() != nullptr) {
    IpcTerms terms;
    GW_CO_TRY(co_await ReceiveDecoded(*host_, &terms));
    const int64_t scale = terms.wanted ? std::min(ipc_bytes / IpcBytes(1), kMostIpcScale) : 0;
    const Buffer shared = memory.AllocateAlone(IpcBytes(scale)).value_or(Buffer());
    terms.memory = shared.size() > 0 ? device.Export(shared).value_or("") : "";
    terms.wanted = !terms.memory.empty();
    terms.scale = scale;
    const bool offered = terms.wanted;
    GW_CO_TRY(co_await Say(*host_, terms));
    if (offered) GW_CO_TRY(co_await ReceiveDecoded(*host_, &terms));
    if (terms.wanted) {
      staged_ = MakeStagedLink(*host_, device, ThroughIpc(shared, scale, 1));
      co_return absl::OkStatus();
    }
  }
  absl::StatusOr<Staging> staging = ThroughHost(device, pinned);
  GW_CO_TRY(staging.status());
  const absl::StatusOr<Buffer> landing = memory.Allocate(host_->window());
  GW_CO_TRY(landing.status());
  staging->landing = *landing;
  staging->buffer_bytes += landing->size();
  staged_ = MakeStagedLink(*host_, device, *std::move(staging));
  co_return absl::OkStatus();
}

void TensorLink::ShareQueue(Device& device) {
  staged_ = MakeSharedQueueLink(*host_, device);
  shares_queue_ = true;
}

absl::StatusOr<Staging> TensorLink::ThroughHost(Device& device, Arena::Account& pinned) const {
  Staging staging{.transport = host_->transport(), .window = host_->window()};
  if (Rings* const rings = host_->rings(); rings != nullptr) {
    const int64_t reach = rings->capacity() + host_->window();
    const absl::StatusOr<Buffer> outgoing = device.Pin(BytesOf(rings->outgoing(), reach));
    const absl::StatusOr<Buffer> incoming = device.Pin(BytesOf(rings->incoming(), reach));
    if (outgoing.ok() && incoming.ok()) {
      staging.berths = RingBerths(*rings, *outgoing, *incoming, 1);
      return staging;
    }
  }
  GW_ASSIGN(Buffer slots, pinned.Allocate(kSlots * host_->window()));
  staging.buffer_bytes = slots.size();
  staging.berths = SlotBerths(*host_, std::move(slots));
  return staging;
}

// Device memory is not mapped twice, so each direction has room for a transfer to run past its end.
int64_t TensorLink::IpcBytes(int64_t scale) const {
  return 2 * scale * (host_->rings()->capacity() + host_->window());
}

Staging TensorLink::ThroughIpc(const Buffer& memory, int64_t scale, int side) const {
  const int64_t half = memory.size() / 2;
  const auto ring = [&](int number) { return memory.Part(memory.data() + number * half, half); };
  return {.berths = RingBerths(*host_->rings(), ring(side), ring(1 - side), scale),
          .transport = Transport::kCudaIpc,
          .window = scale * host_->window(),
          .buffer_bytes = memory.size()};
}

}  // namespace gradweld
