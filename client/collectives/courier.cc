#include "client/collectives/courier.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/telemetry/log.h"
#include "common/transport/message.h"

namespace gradweld {
namespace {

using Clock = Stream::Clock;

// An operation that nobody waits for stays this long, so that one wake-up and one message serve
// all that follow it.
constexpr std::chrono::microseconds kLingerTime(500);
// One that takes longer than that gets a thread at once.
constexpr int64_t kLeastLongBytes = 4 << 20;
constexpr std::chrono::seconds kPollingIsWaitingAfter(2);
// The lead does the work of an inline operation for every rank, so it must be the smaller the more
// ranks there are. One that nobody waits for yet is better off in a group, unless it is tiny.
constexpr int64_t kInlineBytesOfAllRanks = 2 * kMaxInlineBytes;
constexpr int64_t kTinyBytes = 512;
// The most that the lead holds for one rank.
constexpr int64_t kMostAttachedBytes = 4 << 20;

int64_t SizeOf(const Layout& layout) {
  return std::max(layout.inputs.size(), layout.outputs.size());
}

}  // namespace

void CollectiveOperation::Urge(bool helping) {
  if (!urged.exchange(true)) courier->Urge(submission.token, helping);
}

void CollectiveOperation::Polled() {
  Clock::time_point first{};
  const Clock::time_point now = Clock::now();
  if (!first_poll.compare_exchange_strong(first, now) && now - first >= kPollingIsWaitingAfter) {
    Urge(/*helping=*/false);
  }
}

void Courier::Start(Topology topology, bool fuses, std::optional<DeviceId> gpu,
                    std::unique_ptr<Link> control, std::vector<std::unique_ptr<Link>> bulk) {
  stream_ = &control->stream();
  routes_.emplace(std::move(topology));
  fuses_ = fuses;
  const auto finished = [this](std::shared_ptr<Transfer> transfer) { Report(std::move(transfer)); };
  const auto wake_ports = [this] {
    for (const auto& port : ports_) port->stream().Wake();
  };
  for (int lane = 0; lane < std::ssize(bulk); ++lane) {
    ports_.push_back(std::make_unique<BulkPort>(rank_, lane, bulk[lane]->stream(),
                                                BulkPort::Hooks{finished, wake_ports}));
  }
  for (int lane = 0; lane < std::ssize(bulk); ++lane) {
    tasks_.Spawn(ports_[lane]->stream(), Carry(lane, gpu, std::move(bulk[lane])));
  }
  tasks_.Spawn(*stream_, Converse(std::move(control)));
}

// An operation with a defect goes to the lead all the same, so that it uses up its place in its
// line and the other ranks hear of it.
Handle Courier::Submit(CollectiveRequest request, absl::Duration timeout) {
  auto operation = std::make_shared<CollectiveOperation>();
  if (!IsKnown(request.collective) || request.name.size() > kMaxOperationName) {
    operation->Finish(absl::InvalidArgumentError(
        absl::StrCat("an operation needs a known collective, and a name of at most ",
                     kMaxOperationName, " bytes")));
    return Handle(std::move(operation));
  }
  const auto prepare = [&]() -> absl::Status {
    if (!request.defect.empty()) return absl::InvalidArgumentError(request.defect);
    GW_ASSIGN(Layout layout, Layout::Of(request, rank_, routes_->topology().ranks()));
    if (layout.gpu) {
      GW_ASSIGN(const auto gpu, Device::Open(*layout.gpu));
      GW_ASSIGN(operation->marker, gpu->Mark(request.cuda_stream));
    }
    operation->layout = std::move(layout);
    return absl::OkStatus();
  };
  Submission& submission = operation->submission;
  submission.defect = MessageOf(prepare());
  submission.signature = std::move(operation->layout.signature);
  submission.signature.collective = operation->collective = request.collective;
  submission.name = std::move(request.name);
  submission.priority = request.priority;
  submission.timeout_seconds = absl::ToDoubleSeconds(request.timeout.value_or(timeout));
  operation->urged = submission.waited = request.waited;
  const bool pairwise = RowOf(request.collective).pairwise();
  if (RowOf(request.collective).rooted()) submission.signature.root = request.root;
  if (pairwise) submission.signature.tag = request.tag;
  operation->line = !pairwise ? submission.name
                              : absl::StrCat("\n", NameOf(request.collective), request.root, " ",
                                             request.tag, " ", submission.name);
  if (request.waited) return Enqueue(std::move(operation), kCallerHelps);
  if (SizeOf(operation->layout) >= kLeastLongBytes) return Enqueue(std::move(operation), kWake);
  if (fuses_ && !pairwise && request.priority >= 0) return Enqueue(std::move(operation), kLinger);
  // Telling the lead takes less time than waking a thread to do so.
  Handle handle = Enqueue(std::move(operation), kCallerHelps);
  stream_->Help([] { return true; });
  return handle;
}

Handle Courier::Drain() {
  auto operation = std::make_shared<CollectiveOperation>();
  operation->drains = true;
  operation->line.push_back('\n');
  return Enqueue(std::move(operation), kWake);
}

Handle Courier::Enqueue(OperationPtr operation, Haste haste) {
  operation->courier = this;
  operation->stream = stream_;
  const std::lock_guard lock(mutex_);
  if (!failure_.ok()) {
    operation->Finish(failure_);
  } else if (unfinished_ >= kMaxUnfinishedOperations) {
    operation->Finish(absl::ResourceExhaustedError(absl::StrCat(
        "a rank may have at most ", kMaxUnfinishedOperations, " unfinished collectives")));
  } else {
    ++unfinished_;
    operation->submission.token = ++last_token_;
    inbox_.submitted.push_back(operation);
    Notify(haste);
  }
  return Handle(std::move(operation));
}

Handle Courier::Call(const v1::FusionRequest& request) {
  auto call = std::make_shared<FusionCall>();
  call->stream = stream_;
  call->request = request.SerializeAsString();
  call->flushes = request.has_flush();
  const std::lock_guard lock(mutex_);
  if (failure_.ok()) {
    inbox_.calls.push_back(call);
    Notify(kWake);
  } else {
    call->Finish(failure_);
  }
  return Handle(std::move(call));
}

void Courier::Urge(uint64_t token, bool helping) {
  const std::lock_guard lock(mutex_);
  inbox_.urged.push_back(token);
  Notify(helping ? kCallerHelps : kWake);
}

void Courier::Report(std::shared_ptr<Transfer> finished) {
  const std::lock_guard lock(mutex_);
  inbox_.finished.push_back(std::move(finished));
  Notify(kWake);
}

void Courier::Notify(Haste haste) {
  if (haste != kLinger) {
    due_ = true;
    if (haste == kWake) stream_->Wake();
  } else if (due_at_.load() == Clock::time_point::max()) {
    due_at_ = Clock::now() + kLingerTime;
    stream_->WakeAt(due_at_);
  }
}

void Courier::Fail(const absl::Status& error) {
  tasks_.Cancel();
  const std::lock_guard lock(mutex_);
  failure_.Update(error);
  const Inbox inbox = std::exchange(inbox_, {});
  for (const auto& [token, operation] : std::exchange(live_, {})) operation->Finish(failure_);
  for (const auto& operation : inbox.submitted) operation->Finish(failure_);
  for (const auto& call : std::exchange(calls_, {})) call->Finish(failure_);
  for (const auto& call : inbox.calls) call->Finish(failure_);
}

Task Courier::Converse(std::unique_ptr<Link> link) {
  const absl::Status cause = co_await Both(Talk(*link), Listen(*link));
  on_break_(0, cause);
  co_await UntilCancelled();
  co_return cause;
}

Task Courier::Carry(int lane, std::optional<DeviceId> gpu, std::unique_ptr<Link> link) {
  const absl::Status cause = co_await ports_[lane]->Run(*link, routes_->topology().on_gpus, gpu);
  on_break_(lane, cause);
  co_await UntilCancelled();
  co_return cause;
}

bool Courier::HasWork() {
  if (gate_.Poll() || due_ || unsent_calls_ > 0) return true;
  if (gate_.awaits_gpu() && stream_->arming()) stream_->WakeAt(Clock::now() + kGpuPollInterval);
  const Clock::time_point due_at = due_at_;
  if (due_at == Clock::time_point::max()) return false;
  if (stream_->arming()) stream_->WakeAt(due_at);
  return Clock::now() >= due_at;
}

Task Courier::Talk(Link& link) {
  while (true) {
    co_await Until([&] { return HasWork(); });
    Inbox inbox;
    {
      const std::lock_guard lock(mutex_);
      std::swap(inbox, inbox_);
      due_ = false;
      due_at_ = Clock::time_point::max();
    }
    Upward message;
    for (const OperationPtr& operation : inbox.submitted) {
      live_[operation->submission.token] = operation;
      for (CollectiveOperation* blocker : gate_.Add(operation.get())) Hurry(*blocker, message);
    }
    for (const uint64_t token : inbox.urged) {
      if (const auto found = live_.find(token); found != live_.end())
        Hurry(*found->second, message);
    }
    for (const auto& transfer : inbox.finished) message.finished.push_back(transfer->order.id);
    calls_.insert(calls_.end(), inbox.calls.begin(), inbox.calls.end());
    unsent_calls_ += inbox.calls.size();

    gate_.Poll();
    size_t bytes = 0;
    while (CollectiveOperation* operation = bytes < kBatchBytes ? gate_.Next() : nullptr) {
      bytes += Transmit(*operation, message);
    }
    // A request follows what was submitted before it, so it must not catch out what is held back.
    for (const OperationPtr& held : inbox.submitted) {
      held->submission.accepted = enabled_;
      if (!held->sent && held->submission.waited) Hurry(*held, message);
    }
    if (std::ranges::any_of(inbox.calls, &FusionCall::flushes)) {
      for (const auto& [token, operation] : live_) operation->submission.flushed = true;
    }
    for (; bytes < kBatchBytes && unsent_calls_ > 0; --unsent_calls_) {
      message.requests.push_back(calls_[calls_.size() - unsent_calls_]->request);
    }
    if (!message.empty()) {
      const std::string encoded = Encode(message);
      GW_CO_TRY(co_await SendMessage(link, encoded));
    }
    // Only now, since a rank that left before the lead knew would seem to have left halfway.
    for (const auto& transfer : inbox.finished) {
      for (size_t i = 0; i < transfer->operations.size(); ++i) {
        CollectiveOperation& operation = *transfer->operations[i];
        const RouteItem& item = transfer->route->items[i];
        operation.source = item.pattern.root;
        if (++operation.finished_slices == item.slices) Finish(operation, absl::OkStatus());
      }
    }
  }
}

void Courier::Hurry(CollectiveOperation& operation, Upward& message) {
  if (!operation.sent && !operation.held_since) operation.held_since = Clock::now();
  if (!std::exchange(operation.submission.waited, true) && operation.sent) {
    message.waited.push_back(operation.submission.token);
  }
}

size_t Courier::Transmit(CollectiveOperation& operation, Upward& message) {
  if (operation.drains) {
    Finish(operation, absl::OkStatus());
    return 0;
  }
  const Layout& layout = operation.layout;
  Submission& kept = operation.submission;
  Submission& submission = message.submissions.emplace_back(std::move(kept));
  operation.sent = true;
  if (operation.held_since) {
    submission.held_seconds =
        std::chrono::duration<double>(Clock::now() - *operation.held_since).count();
  }

  const bool pairwise = RowOf(operation.collective).pairwise();
  const int64_t most =
      kInlineBytesOfAllRanks / std::max(2, pairwise ? 2 : routes_->topology().ranks());
  const bool worthwhile = submission.waited || pairwise || layout.inputs.size() <= kTinyBytes;
  const int64_t size = layout.inputs.size();
  submission.attached = !layout.gpu && worthwhile && SizeOf(layout) <= most &&
                        attached_bytes_ + size <= kMostAttachedBytes;
  const auto read = [&]() -> absl::Status {
    if (!submission.attached) return absl::OkStatus();
    GW_TRY(layout.Fill(copier_));
    attached_bytes_ += operation.attached_bytes = size;
    submission.inputs.resize(size);
    return copier_.Copy(Extent({BytesOf(submission.inputs.data()).data(), size}), 0, layout.inputs,
                        0, size);
  };
  if (submission.defect.empty()) submission.defect = MessageOf(read());
  return submission.inputs.size() + submission.name.size() +
         kCacheLine * (1 + submission.signature.tensors.size());
}

Task Courier::Listen(Link& link) {
  while (true) {
    Downward message;
    GW_CO_TRY(co_await ReceiveDecoded(link, &message));
    fuses_ = message.fuses;
    enabled_ = message.enabled;
    for (const std::string& warning : message.warnings) Log(Severity::kWarning, warning);
    for (Order& order : message.orders) GW_CO_TRY(Obey(std::move(order)));
    for (Outcome& outcome : message.outcomes) GW_CO_TRY(Conclude(outcome));
    for (const std::string& reply : message.replies) {
      if (calls_.size() == unsent_calls_ || !calls_.front()->reply.ParseFromString(reply)) {
        co_return absl::DataLossError("the lead sent a malformed reply");
      }
      calls_.front()->Finish(FromProto(calls_.front()->reply.error()));
      calls_.pop_front();
    }
  }
}

absl::Status Courier::Conclude(Outcome& outcome) {
  const auto found = live_.find(outcome.token);
  if (found == live_.end()) return absl::DataLossError("the lead named an unknown operation");
  CollectiveOperation& operation = *found->second;
  operation.source = outcome.source;
  if (outcome.code != 0) {
    Finish(operation, {static_cast<absl::StatusCode>(outcome.code), outcome.content});
    return absl::OkStatus();
  }
  const int64_t size = std::ssize(outcome.content);
  GW_TRY(copier_.Copy(operation.layout.outputs, 0,
                      Extent({BytesOf(outcome.content.data()).data(), size}), 0, size));
  Finish(operation, absl::OkStatus());
  return absl::OkStatus();
}

absl::Status Courier::Obey(Order order) {
  GW_ASSIGN(const RouteCache::Found found, routes_->Find(order.route));
  const auto transfer = std::make_shared<Transfer>();
  for (const uint64_t token : order.tokens) {
    const auto operation = live_.find(token);
    if (operation != live_.end()) transfer->operations.push_back(operation->second);
  }
  if (transfer->operations.size() != found.route->items.size() ||
      order.tickets.size() != ports_.size()) {
    return absl::DataLossError("the lead sent a malformed order");
  }
  for (size_t i = 0; i < transfer->operations.size(); ++i) {
    const RouteItem& item = found.route->items[i];
    Layout& layout = transfer->operations[i]->layout;
    if (item.slice > 0 || layout.stand_ins.empty()) continue;
    if (item.pattern.as_stored) layout.UseAsStored();
    GW_TRY(layout.Fill(copier_));
  }
  const CollectiveRoute::RankPlan& plan = found.route->ranks[rank_];
  GW_ASSIGN(transfer->scratch_memory, AllocateHost(plan.scratch_bytes));
  transfer->scratch = Extent({transfer->scratch_memory.data(), plan.scratch_bytes});
  std::ranges::copy(plan.receipts, transfer->awaited_receipts.begin());
  transfer->order = std::move(order);
  transfer->route = found.route;

  transfer->unfinished_tasks = 1;  // Until every port has been asked.
  for (const auto& port : ports_) port->Enlist(transfer);
  if (--transfer->unfinished_tasks == 0) Report(transfer);
  return absl::OkStatus();
}

void Courier::Finish(CollectiveOperation& operation, absl::Status outcome) {
  if (outcome.ok()) outcome = operation.layout.Deliver(copier_);
  attached_bytes_ -= operation.attached_bytes;
  gate_.Finished(&operation);
  operation.layout = {};
  --unfinished_;
  const auto entry = live_.extract(operation.submission.token);
  operation.Finish(std::move(outcome));
}

}  // namespace gradweld
