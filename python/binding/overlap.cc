#include "python/binding/overlap.h"

#include "python/binding/waiting.h"

namespace gradweld::python {
namespace {

// A GPU is far behind the thread that queues its work, which must be free to run ahead this much.
constexpr size_t kMostShipmentsUnderWay = 8;

}  // namespace

Overlap::~Overlap() {
  const std::shared_ptr<Client> client = session_.TryClient();
  if (!client) return;
  for (auto& [number, gradient] : gradients_) step_tensors_.push_back(std::move(gradient));
  const std::deque<Handle>& shipments = client->shipper().under_way();
  if (!shipments.empty()) step_ = shipments.back();
  if (step_) session_.Adopt(*step_, std::move(step_tensors_));
}

void Overlap::Offer(std::shared_ptr<const Route> route, int tensor, std::byte* data,
                    nb::object gradient, uint64_t cuda_stream) {
  const std::shared_ptr<Client> client = session_.client();
  gradients_[client->shipper().Offer(std::move(route), tensor, data, cuda_stream)] =
      std::move(gradient);
}

void Overlap::Flush(bool all, bool wait) {
  const std::shared_ptr<Client> client = session_.client();
  Check(client->shipper().Bucket(all));
  CatchUp(*client, wait ? 0 : kMostShipmentsUnderWay);
}

// A shipment that another rank has yet to join is not waited for, since that rank may be waiting
// for this one in some other collective.
void Overlap::CatchUp(Client& client, size_t allowed) {
  Shipper& shipper = client.shipper();
  while (shipper.under_way().size() > allowed) {
    const std::deque<Handle>& shipments = shipper.under_way();
    if (shipments.empty()) break;
    const Handle oldest = shipments.front();
    if (client.options().world_size > 1 && !oldest.agreed()) break;
    AwaitInterruptibly(oldest, absl::InfiniteDuration());
  }
  for (const uint64_t number : shipper.TakeShipped()) gradients_.erase(number);
}

void Overlap::Settle(const std::shared_ptr<const Route>& route) {
  const std::shared_ptr<Client> client = session_.client();
  while (!Finish(*client, Unwrap(client->shipper().Settle(route))).verdict().settled) {
  }
  CatchUp(*client, 0);
}

void Overlap::Follow(Handle step, std::vector<nb::object> tensors) {
  step_ = std::move(step);
  step_tensors_ = std::move(tensors);
}

bool Overlap::AwaitWeights(int tensor) {
  const std::optional<Handle> step = step_;
  if (!step) return true;
  session_.client();  // In a forked child it would never come.
  while (
      !WithoutGil([&] { return step->arrivals().AwaitWeights(tensor, absl::Milliseconds(50)); })) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  if (!step->done()) return false;
  AwaitStep();
  return true;
}

void Overlap::AwaitStep() {
  const std::optional<Handle> step = step_;
  if (!step) return;
  const std::shared_ptr<Client> client = session_.client();
  AwaitInterruptibly(*step, absl::InfiniteDuration());
  step_.reset();
  step_tensors_.clear();
  CheckOutcome(*client, *step);
}

}  // namespace gradweld::python
