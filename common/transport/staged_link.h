#pragma once

#include <memory>

#include "common/transport/berths.h"

namespace gradweld {

// Whether `device` has passed `ticket`. A condition of a Task on `stream`, which it wakes to ask
// again. If the device never will, that is left in `failure`.
bool HasPassed(Device& device, Ticket ticket, Stream& stream, absl::Status& failure);

struct Staging {
  std::unique_ptr<Berths> berths;
  Transport transport;
  int64_t window;
  int64_t buffer_bytes = 0;
  // Device memory of one window, for an end that borrows. Without it the Berths themselves are
  // lent.
  Buffer landing;
};

// A Link for pieces in a GPU's memory, over `inner`. It never waits for the GPU: a transfer counts
// as done once its copies are in the Device's queue, and later calls move it on. So flush it before
// `inner` is used directly.
std::unique_ptr<Link> MakeStagedLink(Link& inner, Device& device, Staging staging);

// The same for an `inner` that lends, when both ends use one queue of one GPU.
std::unique_ptr<Link> MakeSharedQueueLink(Link& inner, Device& device);

}  // namespace gradweld
