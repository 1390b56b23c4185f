#pragma once

#include <memory>

#include "client/collectives/extent.h"
#include "client/collectives/request.h"

namespace gradweld {

// A contiguous copy in host memory that takes a tensor's place in a collective: because the tensor
// has strides, or because the operation would overwrite it before it is read.
class StandIn {
 public:
  // Redirects `tensor` to the copy.
  static absl::StatusOr<StandIn> For(Tensor& tensor, bool read, bool written);

  absl::Status Fill(Copier& copier) const;
  void Deliver() const;

 private:
  Tensor original_;
  bool read_ = false;
  bool written_ = false;
  Buffer copy_;
};

}  // namespace gradweld
