#include "worker/engine/state_transfer.h"

namespace gradweld {
namespace {

// Sizes, with no memory behind them yet.
std::vector<Bytes> ViewsFor(const ShardStore& store, const std::vector<Part>& parts) {
  std::vector<Bytes> views;
  views.reserve(parts.size());
  for (const Part& part : parts) views.push_back(BytesOf<std::byte>(nullptr, store.BytesOf(part)));
  return views;
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ReadSteps(Workbench& bench, const LaneRoute& route) {
  std::vector<int64_t> steps(route.shard().size());
  for (int i = 0; i < std::ssize(steps); ++i) {
    GW_TRY(route.store.ReadSteps(bench.device(), i, &steps[i]));
  }
  GW_TRY(bench.device().Synchronize());
  return steps;
}

Task SendState(Workbench& bench, Link& link, const LaneRoute& route, const Verdict& verdict) {
  const absl::StatusOr<Buffer> buffer = AllocateHost(verdict.chunk_elements * route.widest_element);
  GW_CO_TRY(buffer.status());
  for (int plane = 0; plane < kPlanes; ++plane) {
    const std::vector<uint8_t> active = TensorsWithPlane(route.spec(), verdict.active, plane);
    for (Chunks chunks(route.shard(), active, verdict.chunk_elements); chunks.Next();) {
      std::vector<Bytes> views = ViewsFor(route.store, chunks.parts());
      Pack(views, buffer->data());
      for (size_t i = 0; i < views.size(); ++i) {
        GW_CO_TRY(route.store.Read(bench.device(), plane, chunks.parts()[i], views[i].data()));
      }
      GW_CO_TRY(bench.device().Synchronize());
      bench.counters().Sent(link, views);
      GW_CO_TRY(co_await Send(link, views));
    }
  }
  co_return absl::OkStatus();
}

Task ReceiveState(Workbench& bench, Link& link, const LaneRoute& route, const Verdict& verdict,
                  const std::vector<int64_t>& steps) {
  for (int i = 0; i < std::ssize(route.shard()); ++i) {
    const int tensor = route.shard()[i].tensor;
    if (verdict.active[tensor] == 0) continue;
    GW_CO_TRY(route.store.WriteSteps(bench.device(), i, steps[tensor]));
  }
  for (int plane = 0; plane < kPlanes; ++plane) {
    const std::vector<uint8_t> active = TensorsWithPlane(route.spec(), verdict.active, plane);
    for (Chunks chunks(route.shard(), active, verdict.chunk_elements); chunks.Next();) {
      std::vector<Bytes> views = ViewsFor(route.store, chunks.parts());
      co_await Until([&] { return link.TryBorrow(views) || !link.status().ok(); });
      GW_CO_TRY(link.status());
      for (size_t i = 0; i < views.size(); ++i) {
        GW_CO_TRY(route.store.Write(bench.device(), plane, chunks.parts()[i], views[i].data()));
      }
      GW_CO_TRY(bench.device().Synchronize());
      bench.counters().Received(link, views);
      link.Release();
    }
  }
  co_return bench.device().Synchronize();
}

}  // namespace gradweld
