#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "client/collectives/bulk_port.h"
#include "client/collectives/gate.h"
#include "client/handle.h"
#include "common/collective/route_cache.h"

namespace gradweld {

struct FusionCall final : Completion {
  std::string request;
  bool flushes = false;
  v1::FusionReply reply;
};

// Runs a rank's collectives: takes them to the lead, and what the lead orders to the BulkPorts.
// The public methods are thread-safe. They only fill an inbox, and the control Link's Stream does
// the rest.
class Courier {
 public:
  // Called from a Stream when a Link to a lane breaks. Operations then wait for Fail().
  using OnBreak = std::function<void(int lane, const absl::Status&)>;

  Courier(int rank, OnBreak on_break) : rank_(rank), on_break_(std::move(on_break)) {}

  // Call once, before anything is submitted, with a bulk Link for each lane.
  void Start(Topology topology, bool fuses, std::optional<DeviceId> gpu,
             std::unique_ptr<Link> control, std::vector<std::unique_ptr<Link>> bulk);

  Handle Submit(CollectiveRequest request, absl::Duration timeout);
  // Done when the collectives submitted so far are, other than sends and recvs.
  Handle Drain();
  Handle Call(const v1::FusionRequest& request);
  void Urge(uint64_t token, bool helping);

  // Closes the Links, and ends waiting and later operations with the first `error` given.
  void Fail(const absl::Status& error);

 private:
  using OperationPtr = std::shared_ptr<CollectiveOperation>;
  struct Inbox {
    std::vector<OperationPtr> submitted;
    std::vector<uint64_t> urged;
    std::vector<std::shared_ptr<Transfer>> finished;
    std::vector<std::shared_ptr<FusionCall>> calls;
  };
  enum Haste : uint8_t { kLinger, kWake, kCallerHelps };

  Handle Enqueue(OperationPtr operation, Haste haste);
  void Report(std::shared_ptr<Transfer> finished);
  void Notify(Haste haste);

  Task Converse(std::unique_ptr<Link> link);
  Task Carry(int lane, std::optional<DeviceId> gpu, std::unique_ptr<Link> link);
  Task Talk(Link& link);
  Task Listen(Link& link);

  bool HasWork();
  static void Hurry(CollectiveOperation& operation, Upward& message);
  // Returns about how many bytes it adds to the message.
  size_t Transmit(CollectiveOperation& operation, Upward& message);
  absl::Status Conclude(Outcome& outcome);
  absl::Status Obey(Order order);
  void Finish(CollectiveOperation& operation, absl::Status outcome);

  const int rank_;
  const OnBreak on_break_;
  Stream* stream_ = nullptr;
  std::optional<RouteCache> routes_;
  std::vector<std::unique_ptr<BulkPort>> ports_;  // For each lane.
  std::atomic<bool> fuses_ = true;
  std::atomic<size_t> unfinished_ = 0;

  std::mutex mutex_;  // Guards the next three.
  Inbox inbox_;
  uint64_t last_token_ = 0;
  absl::Status failure_;
  std::atomic<bool> due_ = false;
  std::atomic<Stream::Clock::time_point> due_at_ = Stream::Clock::time_point::max();

  absl::flat_hash_map<uint64_t, OperationPtr> live_;
  std::deque<std::shared_ptr<FusionCall>> calls_;  // Those that the lead has yet to answer.
  size_t unsent_calls_ = 0;
  bool enabled_ = true;
  int64_t attached_bytes_ = 0;
  Gate gate_;
  Copier copier_;

  TaskGroup tasks_;
};

}  // namespace gradweld
