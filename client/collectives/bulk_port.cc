#include "client/collectives/bulk_port.h"

#include <algorithm>

#include "common/transport/message.h"

namespace gradweld {
namespace {

// Where one Hop's bytes are in this rank.
struct Span {
  const Leg* leg;
  const Extent* extent;
  int64_t offset;
  int64_t size;
};

void FindSpans(const Transfer& transfer, const RouteStep& step, Leg::Ends Leg::* side, int rank,
               std::vector<Span>& spans) {
  spans.clear();
  for (const Hop& hop : step.hops) {
    const Leg& leg = transfer.route->legs[hop.leg];
    const auto* end = std::ranges::find(leg.*side, rank, &End::rank);
    if (end == (leg.*side).end()) continue;
    const int64_t width = leg.Width(*end);
    spans.push_back(
        {&leg, &transfer.ExtentOf(leg, *end), end->offset + hop.begin * width, hop.count * width});
  }
}

// Bytes that are scattered, or on a GPU, are gathered in the staging buffer first.
absl::Status Gather(const std::vector<Span>& spans, Copier& copier, std::vector<Bytes>& pieces) {
  pieces.clear();
  std::byte* staging = nullptr;
  for (const Span& span : spans) {
    if (span.leg->sinks.empty()) continue;
    std::byte* address = span.extent->HostAddress(span.offset, span.size);
    if (address == nullptr) {
      if (staging == nullptr) {
        GW_ASSIGN(staging, copier.Staging());
      }
      address = std::exchange(staging, staging + RoundUp(span.size, kCacheLine));
      GW_TRY(copier.Copy(Extent({address, span.size}), 0, *span.extent, span.offset, span.size));
    }
    pieces.emplace_back(address, span.size);
  }
  return copier.Finish();
}

Task SendByIpc(Link& link, Berths& berths, DeviceId gpu, std::vector<Span> spans, Copier& copier) {
  std::erase_if(spans, [](const Span& span) { return span.leg->sinks.empty(); });
  if (spans.empty()) co_return absl::OkStatus();
  std::vector<Bytes> views;
  views.reserve(spans.size());
  for (const Span& span : spans) views.push_back(BytesOf<std::byte>(nullptr, span.size));
  bool reserved = false;
  co_await Until([&] { return (reserved = berths.TryReserve(views)) || !link.status().ok(); });
  if (!reserved) co_return link.status();
  for (size_t i = 0; i < spans.size(); ++i) {
    const Span& span = spans[i];
    GW_CO_TRY(copier.Copy(Extent({views[i].data(), span.size, gpu}), 0, *span.extent, span.offset,
                          span.size));
  }
  GW_CO_TRY(copier.Finish());
  berths.TryPost(views);
  co_return absl::OkStatus();
}

absl::Status KeepCopies(const Transfer& transfer, const std::vector<Span>& spans, Copier& copier) {
  for (const Span& span : spans) {
    const Leg& leg = *span.leg;
    if (!leg.kept) continue;
    GW_TRY(copier.Copy(transfer.ExtentOf(leg, *leg.kept),
                       leg.kept->offset + span.offset - leg.sources[0].offset, *span.extent,
                       span.offset, span.size));
  }
  return copier.Finish();
}

}  // namespace

void BulkPort::Enlist(const std::shared_ptr<Transfer>& transfer) {
  const std::vector<CollectiveRoute::Role>& roles = transfer->route->lanes[lane_].roles;
  if (roles.empty() || !(roles[rank_].reads || roles[rank_].receives)) return;
  const auto enqueue = [&](Queue& queue) {
    ++transfer->unfinished_tasks;
    const std::lock_guard lock(queue.mutex);
    queue.transfers.push_back(transfer);
    ++queue.size;
  };
  if (roles[rank_].reads) enqueue(uploads_);
  if (roles[rank_].receives) enqueue(downloads_);
  stream_.Wake();
}

Task BulkPort::Run(Link& link, bool lane_is_on_gpu, std::optional<DeviceId> gpu) {
  std::optional<Staging> ipc;
  if (lane_is_on_gpu) {
    const std::unique_ptr<Device> device = gpu ? Device::Open(*gpu).value_or(nullptr) : nullptr;
    GW_CO_TRY(co_await RequestIpc(link, device.get(), &ipc));
  }
  ipc_ = ipc ? ipc->berths.get() : nullptr;
  ipc_device_ = gpu.value_or(DeviceId());
  co_return co_await Both(Work(link, uploads_, &BulkPort::Upload),
                          Work(link, downloads_, &BulkPort::Download));
}

Task BulkPort::Work(Link& link, Queue& queue, Move move) {
  Copier copier(link.lends() ? Topology::kMostChunkBytes : link.window());
  while (true) {
    co_await Until([&] { return queue.size > 0; });
    std::shared_ptr<Transfer> transfer;
    {
      const std::lock_guard lock(queue.mutex);
      transfer = std::move(queue.transfers.front());
      queue.transfers.pop_front();
      --queue.size;
    }
    const Stream::Busy busy(stream_);
    GW_CO_TRY(co_await (this->*move)(link, *transfer, copier));
    if (--transfer->unfinished_tasks == 0) hooks_.finished(std::move(transfer));
  }
}

Task BulkPort::Upload(Link& link, Transfer& transfer, Copier& copier) {
  const CollectiveRoute::LanePlan& plan = transfer.route->lanes[lane_];
  if (plan.roles[rank_].sends) {
    const std::string header = Encode(
        Header{transfer.order.tickets[lane_], plan.announcer == rank_ ? transfer.order.route : ""});
    GW_CO_TRY(co_await SendMessage(link, header));
  }
  std::vector<Span> spans;
  std::vector<Bytes> pieces;
  for (const RouteStep& step : plan.steps) {
    FindSpans(transfer, step, &Leg::sources, rank_, spans);
    if (spans.empty()) continue;
    co_await Until([&] {
      const auto earlier = std::span(transfer.awaited_receipts).first(step.stage);
      return std::ranges::all_of(earlier, [](const auto& awaited) { return awaited == 0; });
    });
    if (ipc_ != nullptr) {
      GW_CO_TRY(co_await SendByIpc(link, *ipc_, ipc_device_, spans, copier));
    } else {
      GW_CO_TRY(Gather(spans, copier, pieces));
      if (!pieces.empty()) GW_CO_TRY(co_await Send(link, pieces));
    }
    GW_CO_TRY(KeepCopies(transfer, spans, copier));
  }
  co_return absl::OkStatus();
}

Task BulkPort::Download(Link& link, Transfer& transfer, Copier& copier) {
  std::vector<Span> spans;
  std::vector<Bytes> pieces;
  for (const RouteStep& step : transfer.route->lanes[lane_].steps) {
    FindSpans(transfer, step, &Leg::sinks, rank_, spans);
    if (spans.empty()) continue;
    pieces.clear();
    for (const Span& span : spans) {
      pieces.emplace_back(span.extent->HostAddress(span.offset, span.size), span.size);
    }
    if (ipc_ == nullptr && std::ranges::count(pieces, nullptr, &Bytes::data) == 0) {
      GW_CO_TRY(co_await Receive(link, pieces));
    } else {
      bool borrowed = false;
      co_await Until([&] {
        borrowed = ipc_ != nullptr ? ipc_->TryTake(pieces) : link.TryBorrow(pieces);
        return borrowed || !link.status().ok();
      });
      const DeviceId place = ipc_ != nullptr ? ipc_device_ : DeviceId();
      if (!borrowed) co_return link.status();
      for (size_t i = 0; i < spans.size(); ++i) {
        GW_CO_TRY(copier.Copy(*spans[i].extent, spans[i].offset,
                              Extent({pieces[i].data(), spans[i].size, place}), 0, spans[i].size));
      }
      GW_CO_TRY(copier.Finish());
      ipc_ != nullptr ? ipc_->Vacate() : link.Release();
    }
    if (--transfer.awaited_receipts[step.stage] == 0 && transfer.route->staged) {
      hooks_.stage_received();
    }
  }
  co_return absl::OkStatus();
}

}  // namespace gradweld
