#pragma once

#include <memory>

#include "common/device/device.h"
#include "common/transport/link.h"

namespace gradweld {

// A Link as its user needs it: once for messages, which are in host memory, and once for tensors,
// which are in the Device's. For a GPU the second stages its bytes through the first, so its
// transfers must all fit the window.
class TensorLink {
 public:
  TensorLink(std::unique_ptr<Link> link, Device& device);
  // For tensors in host memory.
  explicit TensorLink(std::unique_ptr<Link> link) : host_(std::move(link)) {}

  Link& host() const { return *host_; }
  Link& tensors() const { return staged_ ? *staged_ : *host_; }

 private:
  std::unique_ptr<Link> host_;
  std::unique_ptr<Link> staged_;
};

}  // namespace gradweld
