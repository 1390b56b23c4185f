#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "client/collectives/collective_operation.h"
#include "common/collective/collective_route.h"
#include "common/transport/ipc.h"

namespace gradweld {

// An Order, as the ports that carry it out share it.
struct Transfer {
  const Extent& ExtentOf(const Leg& leg, const End& end) const {
    if (end.space == End::kScratch) return scratch;
    const Layout& layout = operations[leg.item]->layout;
    return end.space == End::kInput ? layout.inputs : layout.outputs;
  }

  Order order;
  std::shared_ptr<const CollectiveRoute> route;
  std::vector<std::shared_ptr<CollectiveOperation>> operations;  // For each item.
  Buffer scratch_memory;
  Extent scratch;
  std::array<std::atomic<int>, kStages> awaited_receipts{};
  std::atomic<int> unfinished_tasks = 0;
};

// A rank's side of its bulk Link to one lane: see common/collective/control.h. Sending and
// receiving go through the Orders independently, so the Link stays full from one to the next.
class BulkPort {
 public:
  struct Hooks {
    std::function<void(std::shared_ptr<Transfer>)> finished;
    std::function<void()> stage_received;  // Other ports may be waiting for that.
  };

  BulkPort(int rank, int lane, Stream& stream, Hooks hooks)
      : rank_(rank), lane_(lane), stream_(stream), hooks_(std::move(hooks)) {}

  // Takes on its part of the Transfer, if it has one. Thread-safe.
  void Enlist(const std::shared_ptr<Transfer>& transfer);
  // Ends only with an error. `gpu` is the one by which it would reach a lane that is on a GPU.
  Task Run(Link& link, bool lane_is_on_gpu, std::optional<DeviceId> gpu);

  Stream& stream() const { return stream_; }

 private:
  struct Queue {
    std::mutex mutex;
    std::deque<std::shared_ptr<Transfer>> transfers;
    std::atomic<int> size = 0;
  };
  using Move = Task (BulkPort::*)(Link&, Transfer&, Copier&);

  Task Work(Link& link, Queue& queue, Move move);
  Task Upload(Link& link, Transfer& transfer, Copier& copier);
  Task Download(Link& link, Transfer& transfer, Copier& copier);

  const int rank_;
  const int lane_;
  Stream& stream_;
  const Hooks hooks_;
  Queue uploads_;
  Queue downloads_;
  Berths* ipc_ = nullptr;  // If set, bytes cross in the memory of the lane's GPU,
  DeviceId ipc_device_;    // as this one sees it.
};

}  // namespace gradweld
