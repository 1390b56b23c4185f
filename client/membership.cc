#include "client/membership.h"

#include "common/telemetry/log.h"

namespace gradweld {

Membership::Membership(std::unique_ptr<Connection> connection, const v1::Join& join, Hooks hooks)
    : connection_(std::move(connection)), hooks_(std::move(hooks)) {
  v1::Report report;
  *report.mutable_join() = join;
  connection_->Send(report);
  thread_ = std::thread([this] {
    const absl::Status outcome = Listen();
    hooks_.ended(outcome);
    const absl::MutexLock lock(&mutex_);
    end_ = outcome;
  });
}

Membership::~Membership() {
  connection_->Cancel();
  thread_.join();
}

absl::Status Membership::Listen() {
  while (true) {
    GW_ASSIGN(v1::Command command, connection_->Next());
    if (command.has_end()) return FromProto(command.end());
    if (command.has_warning()) Log(Severity::kWarning, command.warning());
    if (command.has_ping()) {
      v1::Report report;
      *report.mutable_trainer_heartbeat() = hooks_.progress();
      connection_->Send(report);
    }
    const absl::MutexLock lock(&mutex_);
    if (command.has_admission()) admission_ = std::move(*command.mutable_admission());
    if (command.has_left()) left_ = command.left();
    if (command.has_sealed()) sealed_ = std::move(*command.mutable_sealed());
  }
}

template <class Message>
absl::StatusOr<Message> Membership::Await(std::optional<Message>& slot) {
  const auto answered = [&] { return slot.has_value() || end_.has_value(); };
  const absl::MutexLock lock(&mutex_, absl::Condition(&answered));
  if (slot) return *std::exchange(slot, std::nullopt);
  GW_TRY(end_.value_or(absl::OkStatus()));
  return absl::CancelledError("the job is over");
}

bool Membership::Answered(absl::Duration timeout) {
  const auto answered = [&] { return admission_.has_value() || end_.has_value(); };
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&answered), timeout);
}

absl::StatusOr<v1::Admission> Membership::AwaitAdmission() { return Await(admission_); }

absl::StatusOr<Route> Membership::Seal(const RouteSpec& spec) {
  v1::Report report;
  *report.mutable_seal() = ToProto(spec);
  connection_->Send(report);
  GW_ASSIGN(const v1::Sealed sealed, Await(sealed_));
  GW_TRY(FromProto(sealed.error()));
  return FromProto(sealed.route());
}

void Membership::ReportFailure(const absl::Status& error) {
  connection_->Send(FailureReport(0, error));
}

void Membership::Leave() {
  v1::Report report;
  report.mutable_leave();
  connection_->Send(report);
  Await(left_).IgnoreError();
}

absl::Status Membership::AwaitEnd(absl::Duration timeout) {
  const auto ended = [&] { return end_.has_value(); };
  const absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&ended), timeout);
  return end_.value_or(absl::OkStatus());
}

}  // namespace gradweld
