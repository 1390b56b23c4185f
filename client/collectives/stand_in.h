#pragma once

#include <memory>

#include "client/collectives/extent.h"
#include "client/collectives/request.h"

namespace gradweld {

// A contiguous copy that takes a tensor's place in a collective: because the tensor
// has strides, or because the operation would overwrite it before it is read.
class StandIn {
 public:
  // Redirects `tensor` to the copy.
  static absl::StatusOr<StandIn> For(Tensor& tensor, bool read, bool written);

  // These are complete when the Copier has finished.
  absl::Status Fill(Copier& copier) const { return read_ ? Move(copier, true) : absl::OkStatus(); }
  absl::Status Deliver(Copier& copier) const {
    return written_ ? Move(copier, false) : absl::OkStatus();
  }

 private:
  absl::Status Move(Copier& copier, bool packs) const;

  Tensor original_;
  bool read_ = false;
  bool written_ = false;
  Buffer copy_;
};

}  // namespace gradweld
