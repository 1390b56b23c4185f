#pragma once

#include <memory>

#include "common/device/arena.h"
#include "common/transport/staged_link.h"

namespace gradweld {

// A Link as its user needs it: once for messages, which are in host memory, and once for tensors,
// which may be in a GPU's. Transfers of tensors must fit the window of tensors().
class TensorLink {
 public:
  // For tensors in host memory, unless it is opened.
  explicit TensorLink(std::unique_ptr<Link> link) : host_(std::move(link)) {}

  // One of these runs at each end, before anything else. See OfferIpc.
  Task OpenAtRank(Device& device, DeviceId::Kind lanes_kind, Arena::Account& pinned);
  Task OpenAtLane(Device& device, Arena::Account& memory, Arena::Account& pinned, int ranks,
                  int64_t most_ipc_scale);

  Link& host() const { return *host_; }
  Link& tensors() const { return staged_ ? *staged_ : *host_; }
  // Whether both ends must queue their work on one CUDA stream.
  bool shares_queue() const { return shares_queue_; }

  void Pump() const {
    if (staged_) staged_->TryFlush();
  }

  void MoveTo(Stream& stream) const {
    host().MoveTo(stream);
    if (staged_) staged_->MoveTo(stream);
  }

 private:
  absl::Status ShareQueue(Device& device);
  absl::Status Stage(Device& device, absl::StatusOr<Staging> staging);

  std::unique_ptr<Link> host_;
  std::unique_ptr<Link> staged_;
  bool shares_queue_ = false;
};

}  // namespace gradweld
