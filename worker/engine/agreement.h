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

// The rank whose settings count: the first that is not idle, or else rank 0.
int Speaker(std::span<const Proposal> proposals);

// Which tensors take part: those that are present on any rank. A shipment leaves out those that
// some rank may yet produce, so its sums do not depend on timing.
std::vector<uint8_t> ActiveTensors(std::span<const Proposal> proposals);

// Reading all of the weights would slow a large model's step by a third. So unless some rank has
// seen an edit, steps take turns at parts of them.
Audit AuditOf(std::span<const Proposal> proposals, const RouteSpec& spec, uint32_t turn);

// Says where ranks' checksums of a shard's slices differ, if they do. An idle rank has none.
std::string DescribeDrift(std::span<const std::vector<uint64_t>> checksums, const Shard& shard,
                          const RouteSpec& spec);

}  // namespace gradweld
