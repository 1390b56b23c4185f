#include "client/client.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/wiring.h"

namespace gradweld {
namespace {

constexpr size_t kCachedRoutes = 256;
constexpr size_t kWeightSamples = 8;

absl::Status Closed() { return absl::CancelledError("this rank has left the job"); }

std::shared_ptr<Operation> NewOperation(Action action, std::shared_ptr<const Route> route) {
  auto operation = std::make_shared<Operation>();
  operation->proposal.action = action;
  operation->route = std::move(route);
  return operation;
}

}  // namespace

Client::Client(ClientOptions options, const Streams& streams)
    : options_(std::move(options)),
      streams_(streams),
      dispatcher_([this](int lane, const absl::Status& cause) { OnBreak(lane, cause); }) {}

Client::~Client() { dispatcher_.Fail(Closed()); }

absl::StatusOr<std::unique_ptr<Client>> Client::Create(ClientOptions options,
                                                       const Streams& streams) {
  GW_ASSIGN(auto connection, Connection::Open(options.coordinator));
  v1::Join join;
  join.set_job(options.job);
  join.set_rank(options.rank);
  join.set_world_size(options.world_size);
  join.set_device_kind(static_cast<v1::DeviceKind>(options.device.kind));
  join.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));

  std::unique_ptr<Client> client(new Client(std::move(options), streams));
  Dispatcher& dispatcher = client->dispatcher_;
  const auto progress = [&dispatcher] {
    const Dispatcher::Progress now = dispatcher.progress();
    v1::TrainerHeartbeat heartbeat;
    heartbeat.set_started(now.started);
    heartbeat.set_operation(NameOf(now.last));
    heartbeat.set_steps(now.steps);
    return heartbeat;
  };
  const auto ended = [&dispatcher](const absl::Status& outcome) {
    dispatcher.Fail(outcome.ok() ? Closed() : outcome);
  };
  client->membership_ =
      std::make_unique<Membership>(std::move(connection), join, Membership::Hooks{progress, ended});
  return client;
}

absl::Status Client::AwaitStart() {
  GW_ASSIGN(const v1::Admission admission, membership_->AwaitAdmission());
  Wiring wiring = Wire(options_, admission, streams_);
  worker_names_ = std::move(wiring.worker_names);
  transports_ = std::move(wiring.summary);
  solo_ = options_.world_size == 1 && wiring.all_lend;
  // Even after a failure, since a Link must be closed on its own Stream.
  if (!wiring.ports.empty()) dispatcher_.Start(std::move(wiring.ports));
  if (wiring.status.ok()) return absl::OkStatus();
  membership_->ReportFailure(wiring.status);
  return AwaitEnd();
}

void Client::OnBreak(int lane, const absl::Status& cause) {
  membership_->ReportFailure(
      !absl::IsUnavailable(cause)
          ? cause
          : absl::UnavailableError(absl::StrCat(worker_names_[lane],
                                                " exited, was killed or was cut off from rank ",
                                                options_.rank, " (", cause.message(), ")")));
}

absl::StatusOr<std::shared_ptr<const Route>> Client::RouteFor(RouteSpec spec) {
  const absl::MutexLock lock(&routes_mutex_);
  auto cached = routes_.find(spec);
  if (cached == routes_.end()) {
    if (routes_.size() >= kCachedRoutes) {
      const auto in_use = [](const CachedRoute& entry) { return entry.route.use_count() > 1; };
      const auto stalest = std::ranges::min_element(routes_, {}, [&](const auto& entry) {
        return std::pair(in_use(entry.second), entry.second.last_use);
      });
      if (!in_use(stalest->second)) {
        membership_->Forget(stalest->second.route->id);
        routes_.erase(stalest);
      }
    }
    GW_ASSIGN(Route route, membership_->Seal(spec));
    cached =
        routes_.emplace(std::move(spec), CachedRoute{std::make_shared<Route>(std::move(route))})
            .first;
  }
  cached->second.last_use = ++uses_;
  return cached->second.route;
}

absl::StatusOr<Handle> Client::Collective(Proposal proposal, const std::vector<Tensor>& tensors,
                                          const CollectiveOptions& options) {
  proposal.name = options.name;
  proposal.local.cuda_stream = options.cuda_stream;
  RouteSpec spec;
  for (const Tensor& tensor : tensors) spec.tensors.push_back(tensor.spec);
  GW_ASSIGN(auto route, RouteFor(std::move(spec)));
  auto operation = NewOperation(proposal.action, std::move(route));
  operation->proposal = std::move(proposal);
  for (const Tensor& tensor : tensors) operation->values.push_back(tensor.data);
  operation->inputs = operation->values;
  operation->awaits_device = !solo_;
  return dispatcher_.Submit(std::move(operation), /*wake=*/true);
}

absl::StatusOr<Handle> Client::AllReduce(const std::vector<Tensor>& tensors, bool average,
                                         const CollectiveOptions& options) {
  return Collective({.action = Action::kAllReduce, .average = average}, tensors, options);
}

absl::StatusOr<Handle> Client::Broadcast(const std::vector<Tensor>& tensors, int root,
                                         const CollectiveOptions& options) {
  return Collective({.action = Action::kBroadcast, .root = root}, tensors, options);
}

absl::StatusOr<std::shared_ptr<const Route>> Client::SealParameters(
    Rule rule, bool clips, std::vector<TensorSpec> tensors) {
  return RouteFor({.rule = rule, .keeps_sum = clips && !solo_, .tensors = std::move(tensors)});
}

absl::StatusOr<Handle> Client::Step(std::shared_ptr<const Route> parameters, StepRequest request) {
  auto operation = NewOperation(Action::kStep, std::move(parameters));
  Proposal& proposal = operation->proposal;
  proposal.local = request.local;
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
  if (!solo_) GW_TRY(FetchForPeers(*operation));
  return dispatcher_.Submit(std::move(operation), /*wake=*/false);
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

  // Each step looks at other tensors, and at other places in them.
  const std::vector<TensorSpec>& tensors = step.route->spec.tensors;
  const uint64_t steps = dispatcher_.progress().steps;
  proposal.samples.resize(options_.world_size > 1 ? std::min(tensors.size(), kWeightSamples) : 0);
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

Handle Client::LoadState(std::shared_ptr<const Route> parameters, StateView state) {
  auto operation = NewOperation(Action::kLoadState, std::move(parameters));
  operation->proposal.steps = state.steps;
  operation->state = std::move(state);
  return dispatcher_.Submit(std::move(operation), /*wake=*/false);
}

Handle Client::ReadState(std::shared_ptr<const Route> parameters, StateView state) {
  state.steps.assign(state.planes.size(), 0);
  auto operation = NewOperation(Action::kReadState, std::move(parameters));
  operation->state = std::move(state);
  return dispatcher_.Submit(std::move(operation), /*wake=*/false);
}

Handle Client::ReadReport(std::shared_ptr<const Route> parameters) {
  return dispatcher_.Submit(NewOperation(Action::kReadReport, std::move(parameters)),
                            /*wake=*/false);
}

void Client::Leave() {
  if (!left_.exchange(true)) membership_->Leave();
  dispatcher_.Fail(Closed());
}

void Client::Abort(const std::string& reason) {
  const absl::Status error = absl::AbortedError(absl::StrCat("rank ", options_.rank, " ", reason));
  membership_->ReportFailure(error);
  dispatcher_.Fail(error);
}

}  // namespace gradweld
