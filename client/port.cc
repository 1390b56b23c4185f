#include "client/port.h"

#include <algorithm>

#include "common/transport/message.h"

namespace gradweld {
namespace {

// Appends each part's bytes, leaving out tensors that have no address.
void Gather(const RouteSpec& spec, const std::vector<Part>& parts,
            const std::vector<std::byte*>& addresses, std::vector<Bytes>* pieces) {
  for (const Part& part : parts) {
    std::byte* const address = addresses[part.tensor];
    const int64_t size = SizeOf(spec.tensors[part.tensor].dtype);
    if (address != nullptr) pieces->emplace_back(address + part.begin * size, part.count * size);
  }
}

}  // namespace

Task Port::Propose(const Operation& operation) {
  if (operation.proposal.action == Action::kStep) {
    GW_CO_TRY(device_->Adopt(operation.proposal.local.cuda_stream));
  }
  GW_CO_TRY(co_await SendMessage(link_.host(), operation.encoded_proposal));
  co_return co_await ReceiveDecoded(link_.host(), &verdict_);
}

Task Port::CarryOut(Operation& operation) {
  const Proposal& proposal = operation.proposal;
  if (proposal.action == Action::kMeet) co_return absl::OkStatus();
  if (proposal.action == Action::kReadReport) {
    operation.report = verdict_.report;
    co_return absl::OkStatus();
  }
  if (proposal.action == Action::kReadState || proposal.action == Action::kLoadState) {
    co_return co_await MoveState(operation);
  }
  if (lane_ == 0) operation.active = verdict_.active;
  for (const Phase phase : PhasesOf(proposal, operation.route->spec)) {
    GW_CO_TRY(co_await Both(Upload(operation, phase), Download(operation, phase)));
    if (phase.work == Phase::kPrepare && operation.route->InvolvedLanes() > 1) {
      GW_CO_TRY(co_await ExchangeSquares(operation));
    }
  }
  co_return absl::OkStatus();
}

Task Port::Upload(const Operation& operation, Phase phase) {
  const Route& route = *operation.route;
  std::vector<Bytes> pieces;
  for (Chunks chunks(route.shards[lane_], verdict_.active, verdict_.chunk_elements);
       chunks.Next();) {
    pieces.clear();
    if (phase.inputs) Gather(route.spec, chunks.parts(), operation.inputs, &pieces);
    if (phase.updates() && is_source())
      Gather(route.spec, chunks.parts(), operation.values, &pieces);
    if (!pieces.empty()) GW_CO_TRY(co_await Send(link_.tensors(), pieces));
  }
  co_return absl::OkStatus();
}

Task Port::Download(const Operation& operation, Phase phase) {
  if (!phase.updates()) co_return absl::OkStatus();
  const Route& route = *operation.route;
  std::vector<Bytes> pieces;
  for (Chunks chunks(route.shards[lane_], verdict_.active, verdict_.chunk_elements);
       chunks.Next();) {
    pieces.clear();
    Gather(route.spec, chunks.parts(), operation.values, &pieces);
    GW_CO_TRY(co_await Receive(link_.tensors(), pieces));
  }
  co_return absl::OkStatus();
}

// No lane gets the total, and so none changes anything, before all have prepared.
Task Port::ExchangeSquares(Operation& operation) {
  ExactSum squares{};
  GW_CO_TRY(co_await Receive(link_.host(), BytesOf(&squares)));
  if (operation.squares.Add(squares)) std::ranges::for_each(operation.streams, &Stream::Wake);
  if (!is_source()) co_return absl::OkStatus();
  co_await Until([&] { return operation.squares.complete(); });
  squares = operation.squares.total();
  co_return co_await Send(link_.host(), BytesOf(&squares));
}

Task Port::MoveState(Operation& operation) {
  const bool loading = operation.proposal.action == Action::kLoadState;
  if (loading && !is_source()) co_return absl::OkStatus();
  const Shard& shard = operation.route->shards[lane_];
  for (size_t i = 0; !loading && i < shard.size(); ++i) {
    if (shard[i].begin == 0) operation.state.steps[shard[i].tensor] = verdict_.steps.at(i);
  }
  std::vector<Bytes> pieces;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const std::vector<uint8_t> active = TensorsWithPlane(operation.route->spec, plane);
    for (Chunks chunks(shard, active, verdict_.chunk_elements); chunks.Next();) {
      pieces.clear();
      for (const Part& part : chunks.parts()) {
        pieces.push_back(
            BytesOf(operation.state.planes[part.tensor][plane] + part.begin, part.count));
      }
      Task transfer = loading ? Send(link_.host(), pieces) : Receive(link_.host(), pieces);
      GW_CO_TRY(co_await transfer);
    }
  }
  co_return absl::OkStatus();
}

}  // namespace gradweld
