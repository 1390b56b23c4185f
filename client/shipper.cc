#include "client/shipper.h"

#include <algorithm>

namespace gradweld {
namespace {

// Every shipment costs each lane a round trip, and a message with a byte for every tensor.
int64_t BucketBytes(const RouteSpec& spec) {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : spec.tensors) bytes += tensor.bytes();
  return std::clamp<int64_t>(bytes / 32, 256 << 10, 64 << 20);
}

}  // namespace

uint64_t Shipper::Offer(std::shared_ptr<const Route> route, int tensor, std::byte* gradient,
                        uint64_t cuda_stream) {
  if (route != route_ || bucket_bytes_ == 0) bucket_bytes_ = BucketBytes(route->spec);
  route_ = std::move(route);
  unsent_bytes_ += route_->spec.tensors[tensor].bytes();
  if (std::ranges::count(cuda_streams_, cuda_stream) == 0) cuda_streams_.push_back(cuda_stream);
  latest_.resize(route_->spec.tensors.size());
  latest_[tensor] = ++offered_;
  const absl::MutexLock lock(&mutex_);
  queue_.push_back({offered_, tensor, gradient});
  return offered_;
}

absl::Status Shipper::Bucket(bool all) {
  if (offered_ > started_up_to_ && (all || unsent_bytes_ >= bucket_bytes_)) {
    GW_ASSIGN(Handle shipment, Start(/*waits=*/false));
    under_way_.push_back(std::move(shipment));
  }
  under_way();
  return std::exchange(failure_, absl::OkStatus());
}

absl::StatusOr<Handle> Shipper::Settle(std::shared_ptr<const Route> route) {
  if (route != route_) bucket_bytes_ = 0;
  route_ = std::move(route);
  return Start(/*waits=*/true);
}

const std::deque<Handle>& Shipper::under_way() {
  for (; !under_way_.empty() && under_way_.front().done(); under_way_.pop_front()) {
    failure_.Update(under_way_.front().Wait());
  }
  return under_way_;
}

absl::StatusOr<Handle> Shipper::Start(bool waits) {
  auto shipment = std::make_shared<Operation>();
  shipment->route = route_;
  shipment->proposal.action = Action::kShip;
  shipment->proposal.waits = waits;
  shipment->producers = cuda_streams_;
  shipment->prepare = [this, horizon = offered_](Operation& own) { Load(own, horizon); };
  shipment->conclude = [this](const Operation& own) { Unload(own); };
  GW_ASSIGN(Handle handle, submit_(std::move(shipment)));
  cuda_streams_.clear();
  started_up_to_ = offered_;
  unsent_bytes_ = 0;
  return handle;
}

// What is on offer is known only now, since the shipments before may have left some behind.
void Shipper::Load(Operation& shipment, uint64_t horizon) {
  const size_t tensors = shipment.route->spec.tensors.size();
  shipment.inputs.assign(tensors, nullptr);
  shipment.proposal.present.assign(tensors, 0);
  const absl::MutexLock lock(&mutex_);
  for (const Gradient& gradient : queue_) {
    if (gradient.number > horizon) break;
    if (std::exchange(shipment.proposal.present[gradient.tensor], 1) != 0) continue;
    shipment.inputs[gradient.tensor] = gradient.data;
  }
  passes_.resize(tensors);
  shipment.proposal.passes = passes_;
}

void Shipper::Unload(const Operation& shipment) {
  std::vector<uint8_t> taken = shipment.verdict.active;
  const absl::MutexLock lock(&mutex_);
  for (size_t t = 0; t < taken.size(); ++t) {
    passes_[t] = std::min(passes_[t] + taken[t], 2);
    taken[t] &= shipment.proposal.present[t];
  }
  queue_.remove_if([&](const Gradient& gradient) {
    const bool is_taken =
        gradient.tensor < std::ssize(taken) && std::exchange(taken[gradient.tensor], 0) != 0;
    if (is_taken) shipped_.push_back(gradient.number);
    return is_taken;
  });
}

std::vector<uint64_t> Shipper::TakeShipped() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(shipped_, {});
}

void Shipper::Discard(int tensor) {
  const absl::MutexLock lock(&mutex_);
  passes_.at(tensor) = 0;
  discarded_ = true;
}

void Shipper::Feed(Operation& step) {
  Proposal& proposal = step.proposal;
  const size_t tensors = step.route->spec.tensors.size();
  latest_.resize(tensors);
  const absl::MutexLock lock(&mutex_);
  passes_.resize(tensors);
  proposal.shipped = true;
  proposal.passes = passes_;
  proposal.remeasure = discarded_;
  for (size_t t = 0; t < tensors; ++t) {
    proposal.present[t] = passes_[t] > 0 && proposal.group_of[t] >= 0 ? 1 : 0;
    proposal.remeasure = proposal.remeasure || passes_[t] != proposal.present[t];
    // The last gradient of a backward pass is of the first weight that a forward pass needs.
    proposal.turn.push_back(
        static_cast<int32_t>(std::min<uint64_t>(offered_ - latest_[t], 1 << 30)));
  }
  step.arrivals.emplace(step.route->spec, proposal.present);
  step.conclude = [this](const Operation& /*step*/) {
    const absl::MutexLock concluding(&mutex_);
    passes_.clear();
    discarded_ = false;
  };
}

}  // namespace gradweld
