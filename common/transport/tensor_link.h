#pragma once

#include <memory>

#include "common/device/arena.h"
#include "common/transport/link.h"

namespace gradweld {

struct Staging;

// A Link as its user needs it: once for messages, which are in host memory, and once for tensors,
// which may be in a GPU's. Transfers of tensors must fit the window of tensors().
class TensorLink {
 public:
  // For tensors in host memory, unless it is opened.
  explicit TensorLink(std::unique_ptr<Link> link) : host_(std::move(link)) {}

  // One of these runs at each end of an optimizer's Link, before anything else. If both ends have a
  // GPU and share a host, they try CUDA IPC, through no more than `ipc_bytes` of the lane's memory.
  Task OpenAtRank(Device& device, DeviceId::Kind lanes_kind, Arena::Account& pinned);
  Task OpenAtLane(Device& device, Arena::Account& memory, Arena::Account& pinned, int64_t ipc_bytes);

  Link& host() const { return *host_; }
  Link& tensors() const { return staged_ ? *staged_ : *host_; }
  // Whether both ends must queue their work on one CUDA stream.
  bool shares_queue() const { return shares_queue_; }

  void MoveTo(Stream& stream) const {
    host().MoveTo(stream);
    if (staged_) staged_->MoveTo(stream);
  }

 private:
  absl::StatusOr<Staging> ThroughHost(Device& device, Arena::Account& pinned) const;
  Staging ThroughIpc(const Buffer& memory, int64_t scale, int side) const;
  int64_t IpcBytes(int64_t scale) const;
  void ShareQueue(Device& device);

  std::unique_ptr<Link> host_;
  std::unique_ptr<Link> staged_;
  bool shares_queue_ = false;
};

}  // namespace gradweld
