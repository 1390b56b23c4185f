#pragma once

// What users are shown of the operations at the lead.

#include "common/rpc/messages.h"
#include "worker/collectives/matcher.h"

namespace gradweld {

void CountPending(const PendingById& operations, v1::FusionStatus& status);

// Adds the operations and groups that the request asks for.
void ListPending(const PendingById& operations, const Matcher& matcher,
                 const v1::FusionRequest& request, absl::Time now, v1::FusionReply& reply);

}  // namespace gradweld
