#pragma once

#include <span>

#include "worker/collectives/pending.h"

namespace gradweld {

// These two check one rank's signature alone, so that nothing later need doubt its fields.
absl::Status CheckRoot(const Signature& signature, int rank, int ranks);
absl::Status CheckSignature(const Signature& signature, int ranks);

// Checks that the parties, which are in rank order or else a sender and a receiver, mean the same
// operation. The error shows both sides of the first difference.
absl::StatusOr<Pattern> Agree(std::span<const Party> parties, int ranks);

}  // namespace gradweld
