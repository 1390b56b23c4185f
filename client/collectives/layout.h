#pragma once

#include <vector>

#include "client/collectives/stand_in.h"

namespace gradweld {

// Addresses that an operation reads or writes until it is done.
struct Claim {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool writes = false;
  bool gapped = false;  // It has elements at only some of them.

  // Two tensors with gaps, such as columns of one matrix, are taken to interleave.
  bool Meets(const Claim& other) const {
    return begin < other.end && other.begin < end &&
           (!gapped || !other.gapped || begin == other.begin);
  }
};

// Where a rank's side of an operation is in its memory, and what it tells the lead of it.
struct Layout {
  // Fails if the request's tensors do not fit its collective or each other.
  static absl::StatusOr<Layout> Of(CollectiveRequest& request, int rank, int ranks);

  // Reads the tensors that have stand-ins, and writes them.
  absl::Status Fill(Copier& copier) const;
  absl::Status Deliver(Copier& copier) const;
  // Does without stand-ins, since every rank has the signature's `memory_order`.
  void UseAsStored();

  Signature signature;
  Extent as_stored;
  Extent inputs;
  Extent outputs;
  std::vector<StandIn> stand_ins;
  std::vector<Claim> claims;
  std::optional<DeviceId> gpu;
};

}  // namespace gradweld
