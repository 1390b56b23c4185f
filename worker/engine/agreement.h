#pragma once

#include <span>

#include "common/core/protocol.h"
#include "common/core/status.h"

namespace gradweld {

// Checks that a proposal fits its Route, so that nothing later need doubt its indices.
absl::Status CheckProposal(const Proposal& proposal, const RouteSpec& spec, int world_size);

// Checks that every rank proposes the same operation. `specs` are those of each rank's Route. The
// error shows both sides of the first difference.
absl::Status CheckAgreement(std::span<const Proposal> proposals,
                            std::span<const RouteSpec* const> specs);

// Which tensors take part: in a step, those that have a gradient on any rank; otherwise all.
std::vector<uint8_t> ActiveTensors(std::span<const Proposal> proposals, const RouteSpec& spec);

}  // namespace gradweld
