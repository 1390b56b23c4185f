#include "worker/collectives/listing.h"

#include <map>

#include "worker/collectives/fusion_statistics.h"

namespace gradweld {
namespace {

constexpr int kMostListed = 10'000;

// Before the ranks agree, this is only the first one's word.
int64_t BytesOf(const Pending& operation) {
  if (operation.ready) return operation.bytes;
  int64_t bytes = 0;
  for (const TensorSpec& tensor : operation.first().signature.tensors) bytes += tensor.bytes();
  return bytes;
}

}  // namespace

void CountPending(const PendingById& operations, v1::FusionStatus& status) {
  for (const auto& [id, operation] : operations) {
    if (!operation->refusal.ok()) continue;
    status.set_pending_operations(status.pending_operations() + 1);
    status.set_pending_bytes(status.pending_bytes() + BytesOf(*operation));
  }
}

void ListPending(const PendingById& operations, const Matcher& matcher,
                 const v1::FusionRequest& request, absl::Time now, v1::FusionReply& reply) {
  if (!request.list() && !request.has_find()) return;
  std::map<uint64_t, v1::ReadyGroup> groups;
  for (const auto& [id, operation] : operations) {
    const Submission& first = operation->first();
    if (reply.operations_size() == kMostListed) break;
    if (!operation->refusal.ok() || (request.has_find() && first.name != request.find())) continue;
    v1::PendingOperation& listed = *reply.add_operations();
    listed.set_id(id);
    listed.set_name(first.name);
    listed.set_collective(NameOf(first.signature.collective));
    listed.set_priority(operation->ready ? operation->priority : first.priority);
    listed.set_bytes(BytesOf(*operation));
    listed.set_age(absl::ToDoubleSeconds(now - operation->submitted));
    listed.set_ready(operation->ready);
    for (const int rank : matcher.Missing(*operation)) listed.add_missing_ranks(rank);
    if (operation->offset) listed.set_offset(*operation->offset);
    if (!operation->group) continue;
    listed.set_group(operation->group->id);
    v1::ReadyGroup& group = groups[operation->group->id];
    group.set_id(operation->group->id);
    group.set_reason(NameOf(operation->group->reason));
    group.set_bytes(operation->group->bytes);
    group.add_operations(id);
  }
  for (auto& [id, group] : groups) *reply.add_ready_groups() = std::move(group);
}

}  // namespace gradweld
