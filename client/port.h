#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "client/operation.h"
#include "common/core/chunks.h"
#include "common/transport/tensor_link.h"

namespace gradweld {

// A rank's side of its conversation with one lane: see common/core/protocol.h.
class Port {
 public:
  struct Place {
    int rank;
    int lane;
    DeviceId::Kind lanes_kind;
  };

  Port(Place place, std::unique_ptr<Link> link, std::shared_ptr<Device> device,
       Arena::Account pinned)
      : rank_(place.rank),
        lane_(place.lane),
        lanes_kind_(place.lanes_kind),
        device_(std::move(device)),
        pinned_(std::move(pinned)),
        link_(std::move(link)) {}

  // Must come first.
  Task Open();

  Stream& stream() const { return link_.host().stream(); }

  // Sends the proposal and waits for the verdict, which refusal() then gives.
  Task Propose(const Operation& operation);
  const Verdict& verdict() const { return verdict_; }
  absl::Status refusal() const {
    return {static_cast<absl::StatusCode>(verdict_.code), verdict_.refusal};
  }

  // Moves the bytes of an operation that the lane has accepted.
  Task CarryOut(Operation& operation);

 private:
  Task RunPhases(Operation& operation);
  Task Upload(const Operation& operation, Phase phase);
  Task Download(Operation& operation, Phase phase);
  // Like Receive, but tells `arrivals` of each chunk once it is in the weights.
  Task ReceiveArriving(Pieces pieces, const std::vector<Part>& parts, Arrivals& arrivals);
  // Returns whether no chunk is still on its way there.
  bool NoteArrivals(Arrivals& arrivals, absl::Status& failure);
  Chunks ChunksOf(const Operation& operation) const;
  Task AwaitSharedQueue();
  Task ExchangeSquares(Operation& operation);
  Task MoveState(Operation& operation);

  // Each rank takes checksums of its weights just before it sends or overwrites them, while they
  // are needed in the cache anyway.
  absl::Status StartChecksums(const Operation& operation);
  absl::Status AddChecksums(const Chunks& chunks, Pieces weights);
  void NoteChecksumsTaken();
  Task SendChecksums();

  bool is_source() const { return verdict_.source == rank_; }

  const int rank_;
  const int lane_;
  const DeviceId::Kind lanes_kind_;
  const std::shared_ptr<Device> device_;
  Arena::Account pinned_;
  Buffer totals_;  // The checksums on the device. It must outlive the Link's queued work.
  TensorLink link_;
  Verdict verdict_;
  std::deque<std::pair<Ticket, std::vector<Part>>> arriving_;

  std::vector<uint64_t> checksums_;  // For each slice, or empty if none are being taken.
  std::vector<ChecksumRow> rows_;
  bool checksums_taken_ = false;
};

}  // namespace gradweld
