#include "client/wiring.h"

#include <map>

#include "absl/strings/str_join.h"
#include "common/core/text.h"
#include "common/transport/dialer.h"
#include "common/transport/in_process_link.h"

namespace gradweld {
namespace {

LinkSizes SizesFor(const ClientOptions& options, const v1::WorkerInfo& worker,
                   Transport transport) {
  if (options.link_sizes) return *options.link_sizes;
  // Each copy to or from a GPU ends in a wait, so they must be few.
  if (options.device.kind == DeviceId::kCuda || worker.device_kind() == v1::DEVICE_KIND_CUDA) {
    return {.window = 4 << 20, .ring = 8 << 20};
  }
  // System calls cost more than cache misses.
  if (transport == Transport::kTcp) return {.window = 1 << 20, .ring = 2 << 20};
  // Rings stay in the cache. A daemon takes turns on the trainers' cores, and needs longer turns.
  return {.window = 256 << 10, .ring = options.local_worker ? 512 << 10 : 1 << 20};
}

absl::StatusOr<std::unique_ptr<Link>> OpenLocal(LinkHost& host, const LinkRequest& request) {
  std::unique_ptr<Link> ours;
  GW_TRY(host.Accept(request, [&](Stream& stream) {
    auto [a, b] = MakeInProcessLinks(stream);
    ours = std::move(a);
    return std::move(b);
  }));
  return ours;
}

absl::StatusOr<std::unique_ptr<Link>> Open(const ClientOptions& options,
                                           const v1::WorkerInfo& worker, const LinkRequest& request,
                                           Stream& stream) {
  if (options.local_worker && options.local_worker->incarnation == worker.incarnation()) {
    return OpenLocal(*options.local_worker->host, request);
  }
  LinkEndpoint endpoint{.local_socket = worker.data_socket()};
  GW_ASSIGN(endpoint.tcp, Address::Parse(worker.data_address()));
  const auto dial = [&](Transport transport) {
    const Hello hello{.request = request, .sizes = SizesFor(options, worker, transport)};
    return Dial(transport, endpoint, hello, stream);
  };
  if (!options.force_tcp) {
    auto link = dial(Transport::kSharedMemory);
    if (!absl::IsNotFound(link.status())) return link;
  }
  return dial(Transport::kTcp);
}

const char* Explain(Transport transport, bool forced) {
  if (transport == Transport::kInProcess) return "in-process (it is embedded here)";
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
  for (const v1::LaneRange& range : admission.lanes()) {
    const v1::WorkerInfo& worker = range.worker();
    for (request.lane = range.first(); request.lane < range.first() + range.count();
         ++request.lane) {
      auto device = Device::Open(options.device);
      auto link = device.ok()
                      ? Open(options, worker, request, *streams[request.lane % streams.size()])
                      : device.status();
      if (!link.ok()) {
        wiring.status = absl::UnavailableError(
            absl::StrCat("rank ", options.rank, " cannot open a link to ", Printable(worker.name()),
                         " on ", Printable(worker.data_address()), ": ", link.status().message()));
        return wiring;
      }
      if (request.lane == range.first()) ++workers[(*link)->transport()];
      wiring.all_lend = wiring.all_lend && (*link)->lends();
      wiring.ports.push_back(
          std::make_unique<Port>(options.rank, request.lane, *std::move(link), *std::move(device)));
      wiring.worker_names.push_back(Printable(worker.name()));
    }
  }
  wiring.summary = absl::StrJoin(workers, ", ", [&](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.second, entry.second == 1 ? " worker " : " workers ",
                    Explain(entry.first, options.force_tcp));
  });
  return wiring;
}

}  // namespace gradweld
