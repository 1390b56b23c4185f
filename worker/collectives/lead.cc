#include "worker/collectives/lead.h"

#include "common/transport/message.h"
#include "worker/engine/rank_links.h"

namespace gradweld {
namespace {

// Setting the host's clock must not time an operation out.
absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(Stream::Clock::now().time_since_epoch());
}

}  // namespace

template <class Decide>
void Lead::Consult(Decide decide) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  const absl::Status status = decide(SteadyNow());
  failed_ = !status.ok();
  deadline_ = failed_ ? absl::InfiniteFuture() : sequencer_.NextDeadline();
  if (failed_) fail_job_(status);
}

Task Lead::Serve(int rank, std::unique_ptr<Link> link) {
  const absl::Status end = co_await Both(Hear(rank, *link), Tell(rank, *link));
  Consult([&](absl::Time now) {
    return absl::IsUnavailable(end) ? sequencer_.Departed(rank, now) : LostRank(rank, end);
  });
  co_await UntilCancelled();
  co_return end;
}

Task Lead::Hear(int rank, Link& link) {
  while (true) {
    Upward message;
    GW_CO_TRY(co_await ReceiveDecoded(link, &message));
    for (const Submission& each : message.submissions)
      counters_.Received(link, std::ssize(each.inputs));
    Consult([&](absl::Time now) { return sequencer_.Received(rank, std::move(message), now); });
  }
}

// If the Link fails, Hear must still take what the rank said before.
Task Lead::Tell(int rank, Link& link) {
  for (absl::Status status; status.ok();) {
    co_await Until([&] { return sequencer_.HasMail(rank); });
    const Downward message = sequencer_.TakeMail(rank);
    for (const Outcome& each : message.outcomes) {
      if (each.code == 0) counters_.Sent(link, std::ssize(each.content));
    }
    const std::string bytes = Encode(message);
    status = co_await SendMessage(link, bytes);
  }
  co_return absl::OkStatus();
}

Task Lead::KeepTime(Stream& stream) {
  while (true) {
    co_await Until([&] {
      if (deadline_ == absl::InfiniteFuture()) return false;
      const Stream::Clock::time_point due(absl::ToChronoNanoseconds(deadline_ - absl::UnixEpoch()));
      if (stream.arming()) stream.WakeAt(due);
      return Stream::Clock::now() >= due;
    });
    Consult([&](absl::Time now) { return sequencer_.Tick(now); });
  }
}

v1::FusionStatus Lead::Status() const {
  const std::lock_guard lock(mutex_);
  return sequencer_.Status();
}

}  // namespace gradweld
