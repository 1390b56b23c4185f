#include "client/port.h"

#include <algorithm>

#include "common/telemetry/log.h"
#include "common/transport/message.h"
#include "common/transport/staged_link.h"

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

Task Port::Open() {
  GW_CO_TRY(co_await link_.OpenAtRank(*device_, lanes_kind_, pinned_));
  const bool could = lanes_kind_ == DeviceId::kCuda && device_->id().kind == DeviceId::kCuda &&
                     link_.host().transport() == Transport::kSharedMemory;
  if (could && link_.tensors().transport() != Transport::kCudaIpc) {
    Log(rank_ == 0 ? Severity::kInfo : Severity::kDebug,
        absl::StrCat("rank ", rank_, " feeds lane ", lane_,
                     " through host memory: its worker has "
                     "no room for CUDA IPC, or this GPU cannot reach that one"));
  }
  co_return absl::OkStatus();
}

Task Port::Propose(const Operation& operation) {
  if (ReadsGradients(operation.proposal.action) && link_.shares_queue()) {
    GW_CO_TRY(device_->Adopt(operation.proposal.local.cuda_stream));
  }
  GW_CO_TRY(co_await SendMessage(link_.host(), operation.encoded_proposal));
  co_return co_await ReceiveDecoded(link_.host(), &verdict_);
}

Task Port::CarryOut(Operation& operation) {
  const Action action = operation.proposal.action;
  if (lane_ == 0) operation.verdict = verdict_;
  if (ReadsGradients(action)) co_return co_await RunPhases(operation);
  if (action == Action::kReadState || action == Action::kLoadState) {
    co_return co_await MoveState(operation);
  }
  if (action == Action::kReadSteps) {
    const Shard& shard = operation.route->shards[lane_];
    for (size_t i = 0; i < shard.size(); ++i) {
      if (shard[i].begin == 0) operation.state.steps[shard[i].tensor] = verdict_.steps.at(i);
    }
  }
  co_return absl::OkStatus();
}

Task Port::RunPhases(Operation& operation) {
  if (operation.proposal.measured) {
    GW_CO_TRY(co_await Send(link_.tensors(), BytesOf(operation.outside_squares)));
  }
  GW_CO_TRY(StartChecksums(operation));
  for (const Phase phase : verdict_.phases) {
    if (phase.updates() && operation.arrivals && lane_ == 0) {
      Ruling ruling;
      GW_CO_TRY(co_await ReceiveDecoded(link_.host(), &ruling));
      operation.arrivals->Decide(ruling);
    }
    GW_CO_TRY(co_await Both(Upload(operation, phase), Download(operation, phase)));
    if (operation.proposal.action == Action::kShip) co_return co_await AwaitSharedQueue();
    if (operation.proposal.action == Action::kMeasure) {
      GW_CO_TRY(co_await Receive(link_.tensors(), BytesOf(operation.outside_squares + lane_)));
      co_return co_await Flush(link_.tensors());
    }
    if (phase.work == Phase::kPrepare && operation.route->InvolvedLanes() > 1) {
      GW_CO_TRY(co_await ExchangeSquares(operation));
    }
  }
  if (lane_ != 0 && verdict_.audit.period == 0) co_return absl::OkStatus();
  co_return co_await ReceiveDecoded(link_.host(), &operation.epilogues[lane_]);
}

Task Port::Upload(const Operation& operation, Phase phase) {
  const Route& route = *operation.route;
  std::vector<Bytes> pieces;
  for (Chunks chunks = ChunksOf(operation); chunks.Next();) {
    pieces.clear();
    if (phase.inputs) Gather(route.spec, chunks.parts(), operation.inputs, &pieces);
    if (phase.updates() && is_source()) {
      Gather(route.spec, chunks.parts(), operation.values, &pieces);
      GW_CO_TRY(AddChecksums(chunks, Pieces(pieces).last(chunks.parts().size())));
    }
    if (!pieces.empty()) GW_CO_TRY(co_await Send(link_.tensors(), pieces));
  }
  GW_CO_TRY(co_await Flush(link_.tensors()));
  if (phase.updates() && verdict_.audit.period != 0) co_return co_await SendChecksums();
  co_return absl::OkStatus();
}

Task Port::Download(Operation& operation, Phase phase) {
  if (!phase.updates()) co_return absl::OkStatus();
  const Route& route = *operation.route;
  std::vector<Bytes> pieces;
  for (Chunks chunks = ChunksOf(operation); chunks.Next();) {
    pieces.clear();
    Gather(route.spec, chunks.parts(), operation.values, &pieces);
    if (!is_source()) GW_CO_TRY(AddChecksums(chunks, pieces));
    if (chunks.is_last()) NoteChecksumsTaken();
    Task receipt = operation.arrivals ? ReceiveArriving(pieces, chunks.parts(), *operation.arrivals)
                                      : Receive(link_.tensors(), pieces);
    GW_CO_TRY(co_await receipt);
  }
  NoteChecksumsTaken();
  GW_CO_TRY(co_await Flush(link_.tensors()));
  absl::Status failure;
  if (operation.arrivals) {
    co_await Until([&] { return NoteArrivals(*operation.arrivals, failure) || !failure.ok(); });
  }
  co_return failure;
}

// The lane has only queued its reading of the gradients, and the trainer is about to free them.
Task Port::AwaitSharedQueue() {
  if (!link_.shares_queue()) co_return absl::OkStatus();
  const absl::StatusOr<Ticket> ticket = device_->Signal();
  absl::Status failure = ticket.status();
  co_await Until([&] {
    return !failure.ok() || HasPassed(*device_, *ticket, stream(), failure) || !failure.ok();
  });
  co_return failure;
}

Task Port::ReceiveArriving(Pieces pieces, const std::vector<Part>& parts, Arrivals& arrivals) {
  Link& link = link_.tensors();
  absl::Status failure;
  co_await Until([&] {
    NoteArrivals(arrivals, failure);
    if (link.TryReceive(pieces)) return true;
    failure.Update(link.status());
    return !failure.ok();
  });
  const absl::StatusOr<Ticket> ticket = failure.ok() ? device_->Signal() : failure;
  if (ticket.ok()) arriving_.emplace_back(*ticket, parts);
  co_return ticket.status();
}

bool Port::NoteArrivals(Arrivals& arrivals, absl::Status& failure) {
  for (; !arriving_.empty() && HasPassed(*device_, arriving_.front().first, stream(), failure);
       arriving_.pop_front()) {
    arrivals.Land(arriving_.front().second);
  }
  return arriving_.empty();
}

Chunks Port::ChunksOf(const Operation& operation) const {
  return {operation.route->shards[lane_], verdict_.active, verdict_.chunk_elements, verdict_.turn};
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

absl::Status Port::StartChecksums(const Operation& operation) {
  checksums_taken_ = false;
  const bool taken = verdict_.audit.period != 0 && !operation.proposal.idle;
  checksums_.assign(taken ? operation.route->shards[lane_].size() : 0, 0);
  const int64_t size = std::ssize(std::as_bytes(std::span(checksums_)));
  if (size == 0) return absl::OkStatus();
  if (size > totals_.size()) {
    GW_ASSIGN(totals_, device_->Allocate(size));
  }
  return device_->CopyNow(totals_.data(), checksums_.data(), size);
}

absl::Status Port::AddChecksums(const Chunks& chunks, Pieces weights) {
  if (checksums_.empty() || !verdict_.audit.Covers(chunks.number())) return absl::OkStatus();
  const std::vector<Part>& parts = chunks.parts();
  rows_.clear();
  for (size_t i = 0; i < parts.size(); ++i) {
    rows_.push_back(
        {weights[i].data(), std::ssize(weights[i]), totals_.as<uint64_t>() + parts[i].slice});
  }
  return device_->AddChecksums(rows_);
}

void Port::NoteChecksumsTaken() {
  checksums_taken_ = true;
  stream().NoteProgress();
}

// They go while the lane works on the last chunk, so the step needs no further round trip.
Task Port::SendChecksums() {
  co_await Until([&] { return checksums_taken_; });
  if (const int64_t size = std::ssize(std::as_bytes(std::span(checksums_))); size > 0) {
    GW_CO_TRY(device_->CopyNow(checksums_.data(), totals_.data(), size));
  }
  const std::string message = Encode(checksums_);
  co_return co_await SendMessage(link_.host(), message);
}

Task Port::MoveState(Operation& operation) {
  const bool loading = operation.proposal.action == Action::kLoadState;
  if (loading && !is_source()) co_return absl::OkStatus();
  const Shard& shard = operation.route->shards[lane_];
  const RouteSpec& spec = operation.route->spec;
  std::vector<Bytes> pieces;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const std::vector<uint8_t> active = TensorsWithPlane(spec, verdict_.active, plane);
    for (Chunks chunks(shard, active, verdict_.chunk_elements); chunks.Next();) {
      pieces.clear();
      for (const Part& part : chunks.parts()) {
        const int64_t size = spec.PlaneElementBytes(part.tensor);
        pieces.emplace_back(operation.state.planes[part.tensor][plane] + part.begin * size,
                            part.count * size);
      }
      Task transfer = loading ? Send(link_.host(), pieces) : Receive(link_.host(), pieces);
      GW_CO_TRY(co_await transfer);
    }
  }
  co_return absl::OkStatus();
}

}  // namespace gradweld
