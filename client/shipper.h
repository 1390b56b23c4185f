#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "client/handle.h"
#include "client/operation.h"

namespace gradweld {

// Sends a rank's gradients to the workers ahead of their step, a bucket at a time, in the
// background. Ranks may produce them in any order and in any number: a tensor's nth gradient is
// summed with the other ranks' nth. For one caller at a time. The Route must keep sums.
class Shipper {
 public:
  using Submit = std::function<absl::StatusOr<Handle>(std::shared_ptr<Operation>)>;

  explicit Shipper(Submit submit) : submit_(std::move(submit)) {}

  // Takes a gradient that `cuda_stream` produces, and gives it a number. It must stay as it is
  // until TakeShipped returns that, or the Client has left. Bucket() must follow.
  uint64_t Offer(std::shared_ptr<const Route> route, int tensor, std::byte* gradient,
                 uint64_t cuda_stream);
  // Starts a shipment if enough has been offered, or with `all` if anything has. Fails if an
  // earlier one did, whose gradients then stay on offer.
  absl::Status Bucket(bool all = false);
  // Starts one in which this rank has no more to come. Before any other collective operation,
  // repeat it until its verdict is settled.
  absl::StatusOr<Handle> Settle(std::shared_ptr<const Route> route);

  std::vector<uint64_t> TakeShipped();
  // Shipments that are not known to be done, oldest first.
  const std::deque<Handle>& under_way();

  // These need it settled.
  void Discard(int tensor);
  // Makes `step` take the shipped gradients, which are gone once it is accepted.
  void Feed(Operation& step);

 private:
  struct Gradient {
    uint64_t number;
    int tensor;
    std::byte* data;
  };

  absl::StatusOr<Handle> Start(bool waits);
  void Load(Operation& shipment, uint64_t horizon);
  void Unload(const Operation& shipment);

  const Submit submit_;
  std::shared_ptr<const Route> route_;
  int64_t bucket_bytes_ = 0;
  int64_t unsent_bytes_ = 0;
  uint64_t offered_ = 0;
  uint64_t started_up_to_ = 0;
  std::vector<uint64_t> cuda_streams_;  // Of the gradients since then.
  std::vector<uint64_t> latest_;        // The number of each tensor's last gradient.
  std::deque<Handle> under_way_;
  absl::Status failure_;

  absl::Mutex mutex_;
  std::list<Gradient> queue_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> shipped_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint8_t> passes_ ABSL_GUARDED_BY(mutex_);  // As in Proposal.
  bool discarded_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradweld
