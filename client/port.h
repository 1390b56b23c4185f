#pragma once

#include <memory>
#include <vector>

#include "client/operation.h"
#include "common/core/chunks.h"
#include "common/transport/tensor_link.h"

namespace gradweld {

// A rank's side of its conversation with one lane: see common/core/protocol.h.
class Port {
 public:
  Port(int rank, int lane, std::unique_ptr<Link> link, std::unique_ptr<Device> device)
      : rank_(rank), lane_(lane), device_(std::move(device)), link_(std::move(link), *device_) {}

  Stream& stream() const { return link_.host().stream(); }

  // Sends the proposal and waits for the verdict, which refusal() then gives.
  Task Propose(const Operation& operation);
  absl::Status refusal() const {
    return {static_cast<absl::StatusCode>(verdict_.code), verdict_.refusal};
  }

  // Moves the bytes of an operation that the lane has accepted.
  Task CarryOut(Operation& operation);

 private:
  Task RunPhases(Operation& operation);
  Task Upload(const Operation& operation, Phase phase);
  Task Download(const Operation& operation, Phase phase);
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
  const std::unique_ptr<Device> device_;
  const TensorLink link_;
  Verdict verdict_;

  std::vector<uint64_t> checksums_;  // For each slice, or empty if none are being taken.
  Buffer totals_;                    // The same, on the device.
  std::vector<ChecksumRow> rows_;
  bool checksums_taken_ = false;
};

}  // namespace gradweld
