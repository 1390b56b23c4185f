#include "client/client.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/wiring.h"
#include "common/device/host.h"
#include "common/rpc/fusion_policy.h"

namespace gradweld {
namespace {

constexpr int64_t kTcpChunkBytes = 512 << 10;
constexpr size_t kWeightSamples = 8;

absl::Status Closed() { return absl::CancelledError("this rank has left the job"); }

std::shared_ptr<Operation> NewOperation(Action action, std::shared_ptr<const Route> route) {
  auto operation = std::make_shared<Operation>();
  operation->proposal.action = action;
  operation->route = std::move(route);
  return operation;
}

uint64_t ChecksumOf(const RouteSpec& spec, const StateView& state) {
  uint64_t total = 0;
  for (int t = 0; t < std::ssize(state.planes); ++t) {
    const int64_t size = spec.tensors[t].count() * spec.PlaneElementBytes(t);
    for (const std::byte* plane : state.planes[t]) {
      if (plane != nullptr) total = 3 * total + HostChecksum(plane, size);
    }
  }
  return total;
}

// A Link must be closed on its own Stream.
Task Hold(std::unique_ptr<Link> link) {
  co_await UntilCancelled();
  co_return link->status();
}

}  // namespace

Client::Client(ClientOptions options, const Streams& streams)
    : options_(std::move(options)),
      streams_(streams),
      courier_(options_.rank,
               [this](int lane, const absl::Status& cause) { OnBreak(lane, cause); }),
      shipper_(
          [this](std::shared_ptr<Operation> shipment) { return Dispatch(std::move(shipment)); }),
      dispatcher_([this](int lane, const absl::Status& cause) { OnBreak(lane, cause); }) {}

Client::~Client() { Fail(Closed()); }

void Client::Fail(const absl::Status& error) {
  dispatcher_.Fail(error);
  courier_.Fail(error);
}

absl::StatusOr<std::unique_ptr<Client>> Client::Create(ClientOptions options,
                                                       const Streams& streams) {
  GW_ASSIGN(auto connection, Connection::Open(options.coordinator));
  v1::Join join;
  join.set_job(options.job);
  join.set_rank(options.rank);
  join.set_world_size(options.world_size);
  join.set_device_kind(static_cast<v1::DeviceKind>(options.device.kind));
  join.set_offload(options.offload);
  join.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  join.set_host_identity(options.host.empty() ? HostIdentity() : options.host);
  if (options.local_worker) join.set_worker(options.local_worker->incarnation);
  join.set_chunk_bytes(options.chunk_bytes.value_or(options.force_tcp ? kTcpChunkBytes : 0));
  join.set_fusion_strategy(options.fusion_strategy);

  std::unique_ptr<Client> client(new Client(std::move(options), streams));
  Dispatcher& dispatcher = client->dispatcher_;
  const auto progress = [&dispatcher] {
    const Dispatcher::Progress now = dispatcher.progress();
    v1::TrainerHeartbeat heartbeat;
    heartbeat.set_started(now.started);
    heartbeat.set_operation(now.last);
    heartbeat.set_steps(now.steps);
    heartbeat.set_skipped_steps(now.skips);
    return heartbeat;
  };
  const auto ended = [self = client.get()](const absl::Status& outcome) {
    self->Fail(outcome.ok() ? Closed() : outcome);
  };
  client->membership_ =
      std::make_unique<Membership>(std::move(connection), join, Membership::Hooks{progress, ended});
  return client;
}

absl::Status Client::AwaitStart(const std::function<bool()>& cancelled) {
  while (cancelled && !membership_->Answered(absl::Milliseconds(50))) {
    if (cancelled()) return absl::CancelledError("this rank gave up waiting for the others");
  }
  GW_ASSIGN(const v1::Admission admission, membership_->AwaitAdmission());
  const absl::Status connected = Connect(admission);
  if (connected.ok()) return absl::OkStatus();
  membership_->ReportFailure(connected);
  return AwaitEnd();
}

absl::Status Client::Connect(const v1::Admission& admission) {
  Wiring wiring = Wire(options_, admission, streams_);
  worker_names_ = std::move(wiring.worker_names);
  transports_ = std::move(wiring.summary);
  job_ = admission.job();
  std::vector<std::shared_ptr<Device>> devices;
  while (wiring.status.ok() && devices.size() <= wiring.steps.size()) {
    auto device = Device::Open(options_.device);
    wiring.status = device.status();
    if (device.ok()) devices.push_back(*std::move(device));
  }
  if (!wiring.status.ok()) {
    for (Wiring::Links* links : {&wiring.steps, &wiring.bulk, &wiring.control}) {
      for (auto& link : *links) {
        Stream& stream = link->stream();
        unused_links_.Spawn(stream, Hold(std::move(link)));
      }
    }
    return wiring.status;
  }
  solo_ = options_.world_size == 1 && std::ranges::all_of(wiring.bulk, &Link::lends);
  in_place_ = solo_ && wiring.workers_kind == options_.device.kind;
  device_ = std::move(devices.back());
  devices.pop_back();
  const auto pinned = Arena::Shared(Arena::Backing::StagingOf(device_), HostMemory().total,
                                    static_cast<int>(streams_.size()));
  std::vector<std::unique_ptr<Port>> ports;
  ports.reserve(devices.size());
  for (int lane = 0; lane < std::ssize(devices); ++lane) {
    ports.push_back(std::make_unique<Port>(Port::Place{options_.rank, lane, wiring.workers_kind},
                                           std::move(wiring.steps[lane]), std::move(devices[lane]),
                                           Arena::Account(pinned, lane % pinned->pools())));
  }
  if (!ports.empty()) dispatcher_.Start(std::move(ports));
  const bool fuses =
      ParseStrategy(admission.fusion_strategy()).value_or(Strategy::kSize) != Strategy::kNone;
  std::optional<DeviceId> gpu = options_.device;
  if (admission.topology().on_gpus() && gpu->kind == DeviceId::kCpu) gpu = Device::GpuInUse();
  courier_.Start(FromProto(admission.topology()), fuses, gpu, std::move(wiring.control[0]),
                 std::move(wiring.bulk));
  return absl::OkStatus();
}

void Client::OnBreak(int lane, const absl::Status& cause) {
  membership_->ReportFailure(
      !absl::IsUnavailable(cause)
          ? cause
          : absl::UnavailableError(absl::StrCat(worker_names_[lane],
                                                " exited, was killed or was cut off from rank ",
                                                options_.rank, " (", cause.message(), ")")));
}

absl::StatusOr<std::shared_ptr<const Route>> Client::SealParameters(Rule rule, bool clips,
                                                                    std::vector<TensorSpec> tensors,
                                                                    bool ships) {
  const absl::MutexLock lock(&seal_mutex_);
  GW_ASSIGN(Route route, membership_->Seal({rule, ships || (clips && !solo_), std::move(tensors),
                                            lends_state()}));
  return std::make_shared<const Route>(std::move(route));
}

absl::StatusOr<Handle> Client::Step(std::shared_ptr<const Route> parameters, StepRequest request) {
  return Start(Action::kStep, std::move(parameters), std::move(request));
}

absl::StatusOr<Handle> Client::Measure(std::shared_ptr<const Route> parameters,
                                       StepRequest request) {
  return Start(Action::kMeasure, std::move(parameters), std::move(request));
}

absl::StatusOr<Handle> Client::Start(Action action, std::shared_ptr<const Route> parameters,
                                     StepRequest request) {
  auto operation = NewOperation(action, std::move(parameters));
  operation->outside_squares = request.outside_squares;
  Proposal& proposal = operation->proposal;
  proposal.local = request.local;
  proposal.edited = request.edited;
  proposal.idle = request.idle;
  proposal.measured = action == Action::kStep && request.outside_squares != nullptr;
  proposal.clips = request.max_grad_norm.has_value();
  proposal.max_grad_norm = request.max_grad_norm.value_or(0);
  proposal.groups = std::move(request.groups);
  proposal.group_of = std::move(request.group_of);
  proposal.present.reserve(request.gradients.size());
  for (const std::byte* gradient : request.gradients) {
    proposal.present.push_back(gradient != nullptr ? 1 : 0);
  }
  operation->inputs = std::move(request.gradients);
  operation->values = std::move(request.weights);
  if (request.shipped) {
    proposal.scaled = proposal.local.loss_scale != 0;
    shipper_.Feed(*operation);
  }
  if (!in_place_ || request.shipped) GW_TRY(FetchForPeers(*operation));
  operation->producers = {request.local.cuda_stream};
  return Dispatch(std::move(operation));
}

// Lanes that work in place queue behind the producer. Any other work waits for it on the host. Work
// in the background keeps out of the trainer's stream, where a collective could be waiting for it.
absl::StatusOr<Handle> Client::Dispatch(std::shared_ptr<Operation> operation) {
  if (operation->in_background()) {
    GW_ASSIGN(operation->proposal.local.cuda_stream, device_->LastingQueue());
  }
  if (options_.device.kind == DeviceId::kCuda && (!in_place_ || operation->in_background())) {
    for (const uint64_t cuda_stream : operation->producers) {
      GW_ASSIGN(operation->markers.emplace_back(), device_->Mark(cuda_stream));
    }
  }
  return dispatcher_.Submit(std::move(operation));
}

// Other processes cannot follow this one's addresses, so they get the values.
absl::Status Client::FetchForPeers(Operation& step) const {
  Proposal& proposal = step.proposal;
  GW_ASSIGN(const auto device, Device::Open(options_.device));
  GW_TRY(device->Adopt(proposal.local.cuda_stream));
  const auto fetch = [&](float& value, uint64_t& address) {
    const auto* from = reinterpret_cast<const float*>(std::exchange(address, 0));
    return from == nullptr ? absl::OkStatus() : device->CopyNow(&value, from, sizeof value);
  };
  float found_inf = 0;
  GW_TRY(fetch(proposal.loss_scale, proposal.local.loss_scale));
  GW_TRY(fetch(found_inf, proposal.local.found_inf));
  proposal.found_inf = found_inf != 0;
  if (options_.world_size == 1) return absl::OkStatus();

  // Each step looks at other tensors, and at other places in them.
  const std::vector<TensorSpec>& tensors = step.route->spec.tensors;
  const uint64_t steps = dispatcher_.progress().steps;
  proposal.samples.resize(std::min(tensors.size(), kWeightSamples));
  for (size_t i = 0; i < proposal.samples.size(); ++i) {
    WeightSample& sample = proposal.samples[i];
    sample.tensor = static_cast<int32_t>((i * tensors.size() / proposal.samples.size() + steps) %
                                         tensors.size());
    const int64_t bytes = tensors[sample.tensor].bytes();
    const int64_t size = std::min(bytes, std::ssize(sample.bytes));
    if (size == 0 || step.values[sample.tensor] == nullptr) continue;
    const uint64_t at = steps * 1'000'003 % (bytes - size + 1);
    GW_TRY(device->Copy(sample.bytes.data(), step.values[sample.tensor] + at, size));
  }
  return device->Synchronize();
}

Handle Client::Meet(std::string name, std::string note) {
  auto operation = NewOperation(Action::kMeet, std::make_shared<Route>());
  operation->proposal.name = std::move(name);
  operation->proposal.note = std::move(note);
  return dispatcher_.Submit(std::move(operation));
}

Handle Client::LoadState(std::shared_ptr<const Route> parameters, StateView state) {
  auto operation = NewOperation(Action::kLoadState, std::move(parameters));
  Proposal& proposal = operation->proposal;
  proposal.present = state.chosen;
  proposal.steps = state.steps;
  if (options_.world_size > 1) proposal.checksum = ChecksumOf(operation->route->spec, state);
  operation->state = std::move(state);
  return dispatcher_.Submit(std::move(operation));
}

Handle Client::ReadSteps(std::shared_ptr<const Route> parameters) {
  auto operation = NewOperation(Action::kReadSteps, std::move(parameters));
  operation->state.steps.resize(operation->route->spec.tensors.size());
  return dispatcher_.Submit(std::move(operation));
}

Handle Client::ReadState(std::shared_ptr<const Route> parameters, StateView state) {
  auto operation = NewOperation(Action::kReadState, std::move(parameters));
  operation->proposal.present = state.chosen;
  operation->state = std::move(state);
  return dispatcher_.Submit(std::move(operation));
}

Handle Client::ReadReport(std::shared_ptr<const Route> parameters) {
  return dispatcher_.Submit(NewOperation(Action::kReadReport, std::move(parameters)));
}

absl::StatusOr<std::vector<LentState>> Client::BorrowState(const Route& parameters) const {
  if (!options_.local_worker)
    return absl::FailedPreconditionError("the state is in other processes");
  return options_.local_worker->lend(job_, parameters.id);
}

void Client::Leave() {
  if (!left_.exchange(true)) membership_->Leave();
  Fail(Closed());
}

void Client::Abort(const std::string& reason) {
  const absl::Status error = absl::AbortedError(absl::StrCat("rank ", options_.rank, " ", reason));
  membership_->ReportFailure(error);
  Fail(error);
}

}  // namespace gradweld
