#pragma once

// The start of a Link over shared memory to a lane on a GPU. If the rank has a GPU too, and can
// open the lane's memory, tensors then cross in that, and the rings only keep count of them.

#include <optional>

#include "common/device/arena.h"
#include "common/transport/staged_link.h"

namespace gradweld {

// Two processes take turns on a GPU, and each turn costs, so transfers between them are large.
inline constexpr int64_t kMostIpcScale = 8;

// `gpu` may be null. These leave `staging` empty if CUDA IPC is not to be used.
Task RequestIpc(Link& link, Device* gpu, std::optional<Staging>* staging);
// Takes at most `bytes` of `memory`, for a window up to `most_scale` times the Link's.
Task OfferIpc(Link& link, Device& gpu, Arena::Account& memory, int64_t bytes, int64_t most_scale,
              std::optional<Staging>* staging);

}  // namespace gradweld
