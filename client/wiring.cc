#include "client/wiring.h"

#include <map>

#include "absl/strings/str_join.h"
#include "common/core/text.h"
#include "common/transport/dialer.h"
#include "common/transport/in_process_link.h"

namespace gradweld {
namespace {

constexpr LinkSizes kControlSizes{.window = 32 << 10, .ring = 128 << 10};

LinkSizes BulkSizes(const ClientOptions& options, const Topology& topology) {
  const int64_t window = std::max(topology.chunk_bytes, kControlSizes.window);
  return {.window = window,
          .ring = RoundUp((options.local_worker ? 2 : 4) * window, Segment::kGranule)};
}

LinkSizes StepSizes(const ClientOptions& options, const v1::WorkerInfo& worker,
                    Transport transport) {
  if (options.link_sizes) return *options.link_sizes;
  // A copy to or from a GPU takes microseconds to start, so it must be long. But a CPU's lanes are
  // quicker while all of their chunks fit the last cache.
  if (worker.device_kind() == v1::DEVICE_KIND_CUDA) return {.window = 4 << 20, .ring = 8 << 20};
  if (options.device.kind == DeviceId::kCuda) return {.window = 2 << 20, .ring = 4 << 20};
  // System calls cost more than cache misses.
  if (transport == Transport::kTcp) return {.window = 1 << 20, .ring = 2 << 20};
  // Rings stay in the cache. A daemon takes turns on the trainers' cores, and needs longer turns.
  return {.window = 256 << 10, .ring = options.local_worker ? 512 << 10 : 1 << 20};
}

absl::StatusOr<std::unique_ptr<Link>> OpenLocal(LinkHost& host, const LinkRequest& request,
                                                int64_t window) {
  std::unique_ptr<Link> ours;
  GW_TRY(host.Accept(request, [&](Stream& stream) {
    auto [a, b] = MakeInProcessLinks(stream, window);
    ours = std::move(a);
    return std::move(b);
  }));
  return ours;
}

absl::StatusOr<std::unique_ptr<Link>> Open(const ClientOptions& options,
                                           const v1::WorkerInfo& worker, const LinkRequest& request,
                                           std::optional<LinkSizes> sizes, Stream& stream) {
  if (options.local_worker && options.local_worker->incarnation == worker.incarnation()) {
    const bool is_staged = request.channel == Channel::kSteps && options.offload &&
                           options.device.kind == DeviceId::kCuda;
    return OpenLocal(
        *options.local_worker->host, request,
        is_staged ? StepSizes(options, worker, Transport::kInProcess).window : kUnlimitedWindow);
  }
  LinkEndpoint endpoint{.local_socket = worker.data_socket()};
  GW_ASSIGN(endpoint.tcp, Address::Parse(worker.data_address()));
  const auto dial = [&](Transport transport) {
    const Hello hello{.request = request,
                      .sizes = sizes.value_or(StepSizes(options, worker, transport))};
    return Dial(transport, endpoint, hello, stream);
  };
  if (!options.force_tcp) {
    auto link = dial(Transport::kSharedMemory);
    if (!absl::IsNotFound(link.status())) return link;
  }
  return dial(Transport::kTcp);
}

const char* Explain(Transport transport, bool forced, bool among_gpus) {
  if (transport == Transport::kInProcess) return "in-process (it is embedded here)";
  if (transport == Transport::kSharedMemory && among_gpus) return "over CUDA IPC (same host)";
  if (transport == Transport::kSharedMemory) return "over shared memory (same host)";
  return forced ? "over TCP (GRADWELD_TRANSPORT=tcp)"
                : "over TCP (another host or network namespace)";
}

}  // namespace

Wiring Wire(const ClientOptions& options, const v1::Admission& admission, const Streams& streams) {
  LinkRequest request{.job = admission.job(), .rank = options.rank};
  admission.key().copy(request.key.data(), request.key.size());
  Wiring wiring;
  std::map<Transport, int> workers;
  const LinkSizes bulk_sizes = BulkSizes(options, FromProto(admission.topology()));
  for (const v1::LaneRange& range : admission.lanes()) {
    const v1::WorkerInfo& worker = range.worker();
    wiring.workers_kind = static_cast<DeviceId::Kind>(worker.device_kind());
    const auto open = [&](Channel channel, std::optional<LinkSizes> sizes, Wiring::Links& links) {
      if (!wiring.status.ok()) return;
      request.channel = channel;
      auto link = Open(options, worker, request, sizes, *streams[request.lane % streams.size()]);
      if (link.ok()) return links.push_back(*std::move(link));
      wiring.status = absl::UnavailableError(
          absl::StrCat("rank ", options.rank, " cannot open a link to ", Printable(worker.name()),
                       " on ", Printable(worker.data_address()), ": ", link.status().message()));
    };
    for (request.lane = range.first(); request.lane < range.first() + range.count();
         ++request.lane) {
      if (request.lane == 0) open(Channel::kControl, kControlSizes, wiring.control);
      if (options.optimizes) open(Channel::kSteps, std::nullopt, wiring.steps);
      open(Channel::kBulk, bulk_sizes, wiring.bulk);
      wiring.worker_names.push_back(Printable(worker.name()));
    }
    if (!wiring.status.ok()) return wiring;
    ++workers[wiring.bulk.back()->transport()];
  }
  const bool among_gpus =
      options.device.kind == DeviceId::kCuda && wiring.workers_kind == DeviceId::kCuda;
  wiring.summary = absl::StrJoin(workers, ", ", [&](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.second, entry.second == 1 ? " worker " : " workers ",
                    Explain(entry.first, options.force_tcp, among_gpus));
  });
  return wiring;
}

}  // namespace gradweld
