#include "client/dispatcher.h"

#include <algorithm>

namespace gradweld {
namespace {

// Only the lead asks the driver, whose lock the trainer needs for every launch.
Task AwaitInputs(Stream& stream, const Operation& operation) {
  for (const Marker& marker : operation.markers) {
    absl::StatusOr<bool> passed;
    co_await Until([&] {
      if (stream.arming()) stream.WakeAt(Stream::Clock::now() + kGpuPollInterval);
      return (passed = marker()).value_or(true);
    });
    GW_CO_TRY(passed.status());
  }
  co_return absl::OkStatus();
}

bool InvolvesFollowers(const Proposal& proposal, const Verdict& verdict) {
  if (proposal.action == Action::kShip) return std::ranges::count(verdict.active, 1) > 0;
  return proposal.action != Action::kReadReport;
}

}  // namespace

void Dispatcher::Start(std::vector<std::unique_ptr<Port>> ports) {
  work_ = std::vector<std::atomic<Operation*>>(ports.size());
  for (const auto& port : ports) streams_.push_back(&port->stream());
  tasks_.Spawn(*streams_[0], Lead(std::move(ports[0])));
  for (int lane = 1; lane < std::ssize(ports); ++lane) {
    tasks_.Spawn(*streams_[lane], Follow(lane, std::move(ports[lane])));
  }
}

Handle Dispatcher::Submit(std::shared_ptr<Operation> operation) {
  if (streams_.empty()) {
    operation->End(absl::FailedPreconditionError("this client was not made for an optimizer"));
    return Handle(std::move(operation));
  }
  operation->stream = streams_[0];
  operation->epilogues.resize(streams_.size());
  operation->proposal.route = operation->route->id;
  for (int lane = 0; lane < std::ssize(streams_); ++lane) {
    if (operation->route->Involves(lane)) operation->streams.push_back(streams_[lane]);
  }
  {
    const absl::MutexLock lock(&mutex_);
    if (failure_.ok()) {
      queue_.push_back(operation);
    } else {
      operation->End(failure_);
    }
    if (IsCollective(operation->proposal.action)) {
      ++progress_.started;
      progress_.last = operation->proposal.Title();
    }
  }
  if (operation->in_background()) streams_[0]->Wake();  // Nobody may be about to wait for it.
  return Handle(std::move(operation));
}

void Dispatcher::Fail(const absl::Status& error) {
  tasks_.Cancel();
  const absl::MutexLock lock(&mutex_);
  failure_.Update(error);
  for (const auto& operation : std::exchange(queue_, {})) operation->End(failure_);
}

Dispatcher::Progress Dispatcher::progress() const {
  const absl::MutexLock lock(&mutex_);
  return progress_;
}

std::shared_ptr<Operation> Dispatcher::Front() {
  const absl::MutexLock lock(&mutex_);
  return queue_.empty() ? nullptr : queue_.front();
}

bool Dispatcher::HasReadWaiting() {
  const absl::MutexLock lock(&mutex_);
  return !IsCollective(queue_.back()->proposal.action);
}

void Dispatcher::FinishFront(absl::Status outcome) {
  const absl::MutexLock lock(&mutex_);
  Operation& operation = *queue_.front();
  if (operation.proposal.IsOptional() && absl::IsCancelled(outcome)) {
    --progress_.started;
    outcome = absl::OkStatus();
  }
  if (outcome.ok() && operation.proposal.action == Action::kStep) ++progress_.steps;
  progress_.skips = std::max(progress_.skips, operation.verdict.skips);
  for (const Epilogue& epilogue : operation.epilogues) {
    progress_.skips = std::max(progress_.skips, epilogue.skips);
    if (!epilogue.drift.empty()) outcome.Update(absl::InvalidArgumentError(epilogue.drift));
  }
  operation.End(std::move(outcome));
  queue_.pop_front();
}

Task Dispatcher::Lead(std::unique_ptr<Port> port) {
  absl::Status status = co_await port->Open();
  while (status.ok()) {
    std::shared_ptr<Operation> operation;
    co_await Until([&] { return (operation = Front()) != nullptr; });
    status = co_await RunAsLead(*port, *operation);
  }
  on_break_(0, status);
  co_await UntilCancelled();
  co_return status;
}

Task Dispatcher::RunAsLead(Port& port, Operation& operation) {
  GW_CO_TRY(co_await AwaitInputs(port.stream(), operation));
  // One rank may read alone, so that must not queue behind shipments that the others may never
  // join.
  if (operation.proposal.IsOptional() && HasReadWaiting()) {
    FinishFront(absl::CancelledError());
    co_return absl::OkStatus();
  }
  if (operation.prepare) operation.prepare(operation);
  operation.encoded_proposal = Encode(operation.proposal);
  GW_CO_TRY(co_await port.Propose(operation));
  if (port.refusal().ok()) {
    const Stream::Busy busy(port.stream());
    operation.agreed = true;
    if (InvolvesFollowers(operation.proposal, port.verdict())) EnlistFollowers(operation);
    GW_CO_TRY(co_await port.CarryOut(operation));
    co_await Until([&] { return operation.unfinished_lanes == 0; });
    if (operation.conclude) operation.conclude(operation);
  }
  FinishFront(port.refusal());
  co_return absl::OkStatus();
}

void Dispatcher::EnlistFollowers(Operation& operation) {
  operation.unfinished_lanes = static_cast<int>(operation.streams.size()) - 1;
  operation.squares.Expect(std::ssize(operation.streams));
  for (int lane = 1; lane < std::ssize(streams_); ++lane) {
    if (!operation.route->Involves(lane)) continue;
    work_[lane] = &operation;
    streams_[lane]->Wake();
  }
}

// Lane 0 has accepted the operation and may have begun it, so here a refusal is fatal too.
Task Dispatcher::Follow(int lane, std::unique_ptr<Port> port) {
  absl::Status status = co_await port->Open();
  while (status.ok()) {
    co_await Until([&] { return work_[lane] != nullptr; });
    Operation& operation = *work_[lane].exchange(nullptr);
    const Stream::Busy busy(port->stream());
    status = co_await port->Propose(operation);
    if (status.ok() && !port->refusal().ok())
      status = absl::AbortedError(port->refusal().message());
    if (status.ok()) status = co_await port->CarryOut(operation);
    if (status.ok() && --operation.unfinished_lanes == 0) streams_[0]->Wake();
  }
  on_break_(lane, status);
  co_await UntilCancelled();
  co_return status;
}

}  // namespace gradweld
