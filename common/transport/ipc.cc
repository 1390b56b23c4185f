#include "common/transport/ipc.h"

#include "common/transport/message.h"

namespace gradweld {
namespace {

// The ends say this in turn: the rank whether it would use CUDA IPC, the lane what memory it
// offers, and the rank whether it could open that.
struct Terms {
  bool wanted = false;
  std::string memory;
  int64_t scale = 0;

  bool Valid() const { return memory.empty() || (scale >= 1 && scale <= kMostIpcScale); }
  void Fields(auto& archive) { archive(wanted, memory, scale); }
};

Task Say(Link& link, const Terms& terms) {
  const std::string message = Encode(terms);
  co_return co_await SendMessage(link, message);
}

// Device memory is not mapped twice, so each direction has room for a transfer to run past its end.
int64_t BytesFor(Link& link, int64_t scale) {
  return 2 * scale * (link.rings()->capacity() + link.window());
}

Staging StagingIn(const Buffer& memory, Link& link, int64_t scale, int side) {
  const int64_t half = memory.size() / 2;
  const auto ring = [&](int number) { return memory.Part(memory.data() + number * half, half); };
  return {.berths = RingBerths(*link.rings(), ring(side), ring(1 - side), scale),
          .transport = Transport::kCudaIpc,
          .window = scale * link.window(),
          .buffer_bytes = memory.size()};
}

}  // namespace

Task RequestIpc(Link& link, Device* gpu, std::optional<Staging>* staging) {
  if (link.rings() == nullptr) co_return absl::OkStatus();
  Terms terms{.wanted = gpu != nullptr};
  GW_CO_TRY(co_await Say(link, terms));
  if (gpu == nullptr) co_return absl::OkStatus();
  GW_CO_TRY(co_await ReceiveDecoded(link, &terms));
  if (terms.memory.empty()) co_return absl::OkStatus();
  const absl::StatusOr<Buffer> memory = gpu->Import(terms.memory, BytesFor(link, terms.scale));
  terms.wanted = memory.ok();
  if (memory.ok()) staging->emplace(StagingIn(*memory, link, terms.scale, 0));
  co_return co_await Say(link, terms);
}

Task OfferIpc(Link& link, Device& gpu, Arena::Account& memory, int64_t bytes, int64_t most_scale,
              std::optional<Staging>* staging) {
  if (link.rings() == nullptr) co_return absl::OkStatus();
  Terms terms;
  GW_CO_TRY(co_await ReceiveDecoded(link, &terms));
  if (!terms.wanted) co_return absl::OkStatus();
  const int64_t scale = std::min(bytes / BytesFor(link, 1), most_scale);
  const Buffer shared = memory.AllocateAlone(BytesFor(link, scale)).value_or(Buffer());
  terms.memory = shared.size() > 0 ? gpu.Export(shared).value_or("") : "";
  terms.wanted = !terms.memory.empty();
  terms.scale = scale;
  GW_CO_TRY(co_await Say(link, terms));
  if (!terms.wanted) co_return absl::OkStatus();
  GW_CO_TRY(co_await ReceiveDecoded(link, &terms));
  if (terms.wanted) staging->emplace(StagingIn(shared, link, scale, 1));
  co_return absl::OkStatus();
}

}  // namespace gradweld
