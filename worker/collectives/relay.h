#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/collective/control.h"
#include "common/collective/route_cache.h"
#include "worker/engine/counters.h"
#include "worker/engine/rank_links.h"
#include "worker/kernels/kernels.h"
#include "worker/streams/assignments.h"

namespace gradweld {

// One lane's part in a job's collectives. For each step of each Order it borrows the sources'
// bytes, reduces them if need be, and sends the result on while that is still in the cache.
// Everything but the constructor runs on the lane's Stream.
class Relay {
 public:
  Relay(int lane, RouteCache& routes, std::unique_ptr<Device> device, Assignments::Seat& seat,
        Counters& counters, std::function<void(const absl::Status&)> fail_job);

  // These run until they are cancelled.
  Task Serve(int rank, std::unique_ptr<Link> link);
  Task Run(Stream& stream);

 private:
  struct Peer {
    std::optional<Header> header;  // While this is set, the bytes that follow are not yet read.
    // For the current step.
    std::vector<Bytes> views;
    size_t views_used = 0;
    std::vector<Bytes> results;
  };

  Task RunOrder(const CollectiveRoute& route);
  void Expect(const CollectiveRoute& route, const RouteStep& step);
  // Returns whether any result is still in its source's view.
  absl::StatusOr<bool> Compute(const CollectiveRoute& route, const RouteStep& step, int lender);
  absl::Status GrowScratch(int64_t needed);
  void Release(int except);

  const int lane_;
  RouteCache& routes_;
  const std::unique_ptr<Device> device_;
  const std::unique_ptr<Kernels> kernels_;
  Assignments::Seat& seat_;
  Counters& counters_;
  const std::function<void(const absl::Status&)> fail_job_;
  RankLinks links_;
  std::vector<Peer> peers_;
  int connected_ = 0;
  int headers_ = 0;
  uint64_t ticket_ = 0;

  std::vector<Operand> operands_;
  Buffer scratch_;
  Held held_;
};

}  // namespace gradweld
