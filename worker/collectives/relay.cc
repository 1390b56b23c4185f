#include "worker/collectives/relay.h"

#include <algorithm>

#include "common/transport/message.h"

namespace gradweld {

Relay::Relay(int lane, RouteCache& routes, std::unique_ptr<Device> device, Assignments::Seat& seat,
             Counters& counters, std::function<void(const absl::Status&)> fail_job)
    : lane_(lane),
      routes_(routes),
      device_(std::move(device)),
      kernels_(Kernels::For(*device_)),
      seat_(seat),
      counters_(counters),
      fail_job_(std::move(fail_job)),
      links_(routes.topology().ranks()),
      peers_(links_.size()),
      held_(counters.buffer_bytes) {}

// A rank that leaves between two Orders is the lead's concern, and one that leaves within is Run's.
Task Relay::Serve(int rank, std::unique_ptr<Link> link) {
  const Held counted(counters_.links, 1);
  TensorLink own(std::move(link));
  absl::Status status = co_await own.OpenAtLane(*device_, seat_.memory(), seat_.pinned(),
                                                links_.size(), /*most_ipc_scale=*/1);
  const Held buffers(counters_.buffer_bytes, own.tensors().buffer_bytes());
  links_.Set(rank, &own);
  ++connected_;
  if (own.host().window() < routes_.topology().chunk_bytes) {
    status = absl::InvalidArgumentError("its link is too narrow");
  }
  while (status.ok()) {
    Header header;
    status = co_await ReceiveDecoded(own.host(), &header);
    if (!status.ok()) break;
    peers_[rank].header = std::move(header);
    ++headers_;
    co_await Until([&] { return !peers_[rank].header; });
  }
  if (!absl::IsUnavailable(status)) fail_job_(LostRank(rank, status));
  co_await UntilCancelled();
  co_return status;
}

Task Relay::Run(Stream& stream) {
  co_await Until([&] { return connected_ == links_.size(); });
  absl::Status status;
  if (routes_.topology().on_gpus) status = GrowScratch(2 * routes_.topology().chunk_bytes);
  for (; status.ok(); ++ticket_) {
    auto announcer = peers_.end();
    co_await Until([&] {
      if (headers_ == 0) return false;
      announcer = std::ranges::find_if(peers_, [&](const Peer& peer) {
        return peer.header && peer.header->ticket == ticket_ && !peer.header->route.empty();
      });
      return announcer != peers_.end();
    });
    const Stream::Busy busy(stream);
    const absl::StatusOr<RouteCache::Found> found = routes_.Find(announcer->header->route);
    status = LostRank(static_cast<int>(announcer - peers_.begin()), found.status());
    if (status.ok()) status = co_await RunOrder(*found->route);
  }
  fail_job_(status);
  co_return status;
}

Task Relay::RunOrder(const CollectiveRoute& route) {
  const CollectiveRoute::LanePlan& plan = route.lanes[lane_];
  if (plan.announcer < 0) co_return absl::DataLossError("a rank sent a lane another's work");
  const auto announced = [&](int rank) {
    return !plan.roles[rank].sends ||
           (peers_[rank].header && peers_[rank].header->ticket == ticket_);
  };
  const auto borrow = [&](int rank) {
    return peers_[rank].views.empty() || links_[rank].tensors().TryBorrow(peers_[rank].views);
  };
  const auto send = [&](int rank) {
    return peers_[rank].results.empty() || links_[rank].tensors().TrySend(peers_[rank].results);
  };
  GW_CO_TRY(co_await links_.ForAll(announced));
  const int local = links_.Lender();
  for (const RouteStep& step : plan.steps) {
    Expect(route, step);
    const int lender = local >= 0 && !peers_[local].views.empty() ? local : -1;
    GW_CO_TRY(co_await links_.ForAll(borrow, lender));
    const absl::StatusOr<bool> forwards = Compute(route, step, lender);
    GW_CO_TRY(forwards.status());
    if (!*forwards) Release(/*except=*/lender);
    GW_CO_TRY(co_await links_.ForAll(send, lender));
    Release(/*except=*/-1);
  }
  if (routes_.topology().on_gpus) GW_CO_TRY(co_await links_.Flush());
  for (int rank = 0; rank < links_.size(); ++rank) {
    if (!plan.roles[rank].sends) continue;
    peers_[rank].header.reset();
    --headers_;
  }
  co_return absl::OkStatus();
}

void Relay::Expect(const CollectiveRoute& route, const RouteStep& step) {
  for (Peer& peer : peers_) {
    peer.views_used = 0;
    peer.results.clear();
  }
  for (const Hop& hop : step.hops) {
    const Leg& leg = route.legs[hop.leg];
    if (leg.sinks.empty()) continue;
    for (const End& end : leg.sources) {
      peers_[end.rank].views.emplace_back(static_cast<std::byte*>(nullptr),
                                          hop.count * leg.Width(end));
    }
  }
}

absl::StatusOr<bool> Relay::Compute(const CollectiveRoute& route, const RouteStep& step,
                                    int lender) {
  int64_t needed = 0;
  for (const Hop& hop : step.hops) {
    const Leg& leg = route.legs[hop.leg];
    if (leg.arithmetic) needed += RoundUp(hop.count * leg.Width(leg.sinks[0]), kCacheLine);
  }
  if (needed > scratch_.size()) GW_TRY(GrowScratch(needed));

  bool forwards = false;
  std::byte* scratch = scratch_.data();
  for (const Hop& hop : step.hops) {
    const Leg& leg = route.legs[hop.leg];
    if (leg.sinks.empty()) continue;
    // A lender whose inputs are to be replaced gets the result where it belongs, with no copy.
    const bool replaces = RowOf(route.items[leg.item].pattern.collective).in_place() &&
                          leg.stage == kExchange &&
                          std::ranges::find(leg.sinks, lender, &End::rank) != leg.sinks.end();
    std::byte* result = nullptr;
    operands_.clear();
    for (const End& end : leg.sources) {
      Peer& peer = peers_[end.rank];
      std::byte* const view = peer.views[peer.views_used++].data();
      operands_.push_back({view, end.space == End::kScratch, end.opens_host});
      if (!leg.arithmetic || (replaces && end.rank == lender && end.space == End::kInput)) {
        result = view;
      }
    }
    const int64_t bytes = hop.count * leg.Width(leg.sinks[0]);
    if (result == nullptr) result = std::exchange(scratch, scratch + RoundUp(bytes, kCacheLine));
    if (leg.arithmetic) GW_TRY(kernels_->Combine(*leg.arithmetic, operands_, result, hop.count));
    forwards = forwards || !leg.arithmetic;
    for (const End& end : leg.sinks) peers_[end.rank].results.emplace_back(result, bytes);
  }
  for (int rank = 0; rank < links_.size(); ++rank) {
    counters_.Received(links_[rank].tensors(), peers_[rank].views);
    counters_.Sent(links_[rank].tensors(), peers_[rank].results);
  }
  return forwards;
}

// On the host it is a transfer buffer like the rings, so a full budget cannot fail an Order.
absl::Status Relay::GrowScratch(int64_t needed) {
  const int64_t size = RoundUp(needed, routes_.topology().chunk_bytes);
  const bool is_pooled = routes_.topology().on_gpus;
  GW_TRY(device_->Synchronize());
  scratch_ = {};
  GW_ASSIGN(scratch_, is_pooled ? seat_.memory().Allocate(size) : device_->Allocate(size));
  held_.Set(size);
  return absl::OkStatus();
}

void Relay::Release(int except) {
  for (int rank = 0; rank < links_.size(); ++rank) {
    if (rank == except || peers_[rank].views.empty()) continue;
    links_[rank].tensors().Release();
    peers_[rank].views.clear();
  }
}

}  // namespace gradweld
