#include "worker/collectives/sequencer.h"

#include <algorithm>

#include "common/core/text.h"
#include "worker/collectives/inline_run.h"
#include "worker/collectives/listing.h"
#include "worker/collectives/signatures.h"

namespace gradweld {
namespace {

constexpr absl::Duration kFirstWarning = absl::Seconds(30);
constexpr absl::Duration kPatrolInterval = absl::Milliseconds(100);

bool IsPairwise(const Submission& submission) {
  return RowOf(submission.signature.collective).pairwise();
}

absl::Status HasExited(int rank) {
  return absl::UnavailableError(absl::StrCat(
      "rank ", rank, " has exited or was killed, and the others cannot go on without it"));
}

}  // namespace

Sequencer::Sequencer(RouteCache& routes, const std::string& strategy)
    : routes_(routes),
      inline_routes_(InlineTopology(routes.topology())),
      ranks_(routes.topology().ranks()),
      mail_(size()),
      matcher_(size()),
      fusion_(strategy),
      scheduler_(routes.topology()),
      tickets_(routes.topology().lanes()) {}

absl::Status Sequencer::Received(int rank, Upward message, absl::Time now) {
  for (const uint64_t order : message.finished) {
    if (const auto transfer = scheduler_.Finished(rank, order, now)) {
      fusion_.Measured(transfer->bytes, transfer->operations, transfer->time);
    }
  }
  for (Submission& submission : message.submissions) {
    GW_TRY(Submit(rank, std::move(submission), now));
  }
  for (const uint64_t token : message.waited) {
    const auto found = ranks_[rank].by_token.find(token);
    if (found != ranks_[rank].by_token.end()) Wait(rank, *found->second, now);
  }
  GW_TRY(Dispatch(now));
  for (const std::string& bytes : message.requests) {
    v1::FusionRequest request;
    if (!request.ParseFromString(bytes)) return absl::DataLossError("a request was malformed");
    const absl::Status refusal = Change(request);
    GW_TRY(Dispatch(now));
    v1::FusionReply reply;
    *reply.mutable_error() = ToProto(refusal);
    *reply.mutable_status() = Status();
    ListPending(operations_, matcher_, request, now, reply);
    mail_.To(rank, reply.ByteSizeLong()).replies.push_back(reply.SerializeAsString());
  }
  return absl::OkStatus();
}

absl::Status Sequencer::Submit(int rank, Submission submission, absl::Time now) {
  const Signature& signature = submission.signature;
  if (!IsKnown(signature.collective) || submission.name.size() > kMaxOperationName ||
      submission.inputs.size() > kMaxInlineBytes ||
      ranks_[rank].by_token.contains(submission.token)) {
    return absl::DataLossError(absl::StrCat("rank ", rank, " made a malformed submission"));
  }
  const absl::Status bad_root = CheckRoot(signature, rank, size());
  absl::Status defect = submission.defect.empty() ? bad_root : Invalid(submission.defect);
  if (defect.ok()) defect = CheckSignature(signature, size());
  if (!defect.ok() && size() > 1) defect = Annotate(absl::StrCat("on rank ", rank), defect);
  // Why it can never meet the other ranks' submissions, if so.
  const absl::Status loss = bad_root.ok() || !IsPairwise(submission) ? LossOf(signature) : defect;
  const auto create = [&] {
    auto& operation = operations_[++last_id_] = std::make_unique<Pending>();
    operation->id = last_id_;
    operation->submitted = now;
    return operation.get();
  };
  const auto [operation, complete] =
      loss.ok() ? matcher_.Add(rank, submission, create) : Matcher::Match{create(), true};
  if (operation->parties.empty() && !fusion_.enabled() && !submission.accepted &&
      signature.collective != Collective::kBarrier) {
    defect.Update(absl::FailedPreconditionError(
        "fusion is disabled for this job, so it takes no new operations. Enable it first."));
  }
  const uint64_t token = submission.token;
  const bool waited = submission.waited;
  operation->flushed = operation->flushed || submission.flushed;
  Party& party = operation->parties.emplace_back(Party{rank, std::move(submission)});
  ranks_[rank].by_token[token] = operation;

  if (!operation->refusal.ok()) {
    TellRefusal(*operation, party);
  } else if (!loss.ok() || !defect.ok()) {
    Refuse(*operation, loss.ok() ? defect : loss);
  } else {
    if (waited) Wait(rank, *operation, now);
    if (complete) Ready(*operation, now);
  }
  if (complete && !operation->refusal.ok()) Retire(*operation);
  return absl::OkStatus();
}

absl::Status Sequencer::LossOf(const Signature& signature) const {
  if (departures_ == 0) return absl::OkStatus();
  if (!RowOf(signature.collective).pairwise()) return HasExited(first_departed_);
  if (signature.root == kAnyRank) {
    return departures_ + 1 < size() ? absl::OkStatus() : HasExited(first_departed_);
  }
  return ranks_[signature.root].departed ? HasExited(signature.root) : absl::OkStatus();
}

void Sequencer::Ready(Pending& operation, absl::Time now) {
  std::ranges::sort(operation.parties, {}, [](const Party& party) {
    return std::pair(party.submission.signature.collective == Collective::kRecv, party.rank);
  });
  absl::StatusOr<Pattern> pattern =
      Agree({operation.parties.data(), operation.parties.size()}, size());
  if (!pattern.ok()) return Refuse(operation, pattern.status());
  operation.ready = true;
  operation.pattern = *std::move(pattern);
  operation.bytes = operation.pattern.Bytes(size());
  operation.attached = operation.bytes <= kMaxInlineBytes;
  operation.priority = operation.first().priority;
  for (const Party& party : operation.parties) {
    operation.attached = operation.attached && party.submission.attached;
    operation.priority = std::min(operation.priority, party.submission.priority);
  }
  fusion_.Add(&operation, now);
  if (operation.vigil || operation.flushed || !fusion_.enabled()) hurried_.push_back(&operation);
}

void Sequencer::Wait(int rank, Pending& operation, absl::Time now) {
  const Party& party = *std::ranges::find(operation.parties, rank, &Party::rank);
  const absl::Duration timeout = absl::Seconds(party.submission.timeout_seconds);
  const absl::Time since = now - absl::Seconds(party.submission.held_seconds);
  if (operation.vigil && operation.vigil->since + operation.vigil->timeout <= since + timeout)
    return;
  operation.vigil = {rank, since, timeout, std::min(kFirstWarning, timeout / 2)};
  if (operation.ready) hurried_.push_back(&operation);
  next_patrol_ = std::min(next_patrol_, now + kPatrolInterval);
}

void Sequencer::Refuse(Pending& operation, const absl::Status& error) {
  operation.refusal = Annotate(operation.title(), error);
  for (Party& party : operation.parties) TellRefusal(operation, party);
}

void Sequencer::TellRefusal(const Pending& operation, Party& party) {
  std::string().swap(party.submission.inputs);
  mail_.Conclude(party.rank, {party.submission.token, operation.refusal.raw_code(),
                              MessageOf(operation.refusal)});
}

void Sequencer::GiveUp(Pending& operation, const absl::Status& error) {
  if (operation.refusal.ok()) Refuse(operation, error);
  if (!IsPairwise(operation.first())) return;
  matcher_.Withdraw(operation);
  Retire(operation);
}

void Sequencer::Retire(Pending& operation) {
  for (const Party& party : operation.parties) {
    ranks_[party.rank].by_token.erase(party.submission.token);
  }
  operations_.erase(operations_.find(operation.id));
}

absl::Status Sequencer::Departed(int rank, absl::Time now) {
  if (scheduler_.Involves(rank)) {
    return absl::UnavailableError(
        absl::StrCat("rank ", rank, " exited, was killed or was cut off in mid-operation"));
  }
  ranks_[rank].departed = true;
  mail_.Close(rank);
  if (departures_++ == 0) first_departed_ = rank;

  std::vector<Pending*> unmatched;
  for (const auto& [id, operation] : operations_) {
    if (!operation->ready) {
      unmatched.push_back(operation.get());
    } else if (!IsPairwise(operation->first())) {
      fusion_.Hurry(*operation, SealReason::kFlush);
    }
  }
  for (Pending* operation : fusion_.TakeReleased()) {
    Refuse(*operation, HasExited(rank));
    Retire(*operation);
  }
  matcher_.Abandon();
  for (Pending* operation : unmatched) {
    const absl::Status loss =
        operation->parties[0].rank == rank ? HasExited(rank) : LossOf(operation->first().signature);
    if (loss.ok()) continue;
    const bool pairwise = IsPairwise(operation->first());
    GiveUp(*operation, loss);
    if (!pairwise) Retire(*operation);
  }
  return Dispatch(now);
}

absl::Status Sequencer::Tick(absl::Time now) {
  if (now >= next_patrol_) Patrol(now);
  return Dispatch(now);
}

// Each waiting rank is warned of its oldest operation only.
void Sequencer::Patrol(absl::Time now) {
  std::vector<Pending*> awaited;
  for (const auto& [id, operation] : operations_) {
    if (operation->vigil && !operation->ready && operation->refusal.ok()) {
      awaited.push_back(operation.get());
    }
  }
  next_patrol_ = awaited.empty() ? absl::InfiniteFuture() : now + kPatrolInterval;
  std::vector<bool> seen(size());
  for (Pending* operation : awaited) {
    Pending::Vigil& vigil = *operation->vigil;
    const absl::Duration waited = now - vigil.since;
    const bool oldest = !seen[vigil.rank];
    seen[vigil.rank] = true;
    if (waited < vigil.timeout && !(oldest && waited >= vigil.next_warning)) continue;
    const std::vector<int> missing = matcher_.Missing(*operation);
    const std::string wait =
        absl::StrCat("waited ", absl::FormatDuration(absl::Trunc(waited, kPatrolInterval)), " for ",
                     missing.empty() ? "any rank" : FormatRanks(missing));
    if (waited >= vigil.timeout) {
      GiveUp(*operation,
             absl::DeadlineExceededError(absl::StrCat(
                 "rank ", vigil.rank, " ", wait,
                 ". Raise the timeout of the group, or GRADWELD_TIMEOUT, to allow longer.")));
    } else {
      mail_.To(vigil.rank)
          .warnings.push_back(
              absl::StrCat(operation->title(), ": rank ", vigil.rank, " has ", wait));
      vigil.next_warning = 2 * waited;
    }
  }
}

absl::Status Sequencer::Dispatch(absl::Time now) {
  fusion_.SealExpired(now);
  for (const Pending* operation : hurried_) {
    fusion_.Hurry(*operation, operation->vigil ? SealReason::kWait : SealReason::kFlush);
  }
  hurried_.clear();
  for (Pending* operation : fusion_.TakeReleased()) scheduler_.Add(operation);
  if (const auto priority = scheduler_.NextPriority()) fusion_.Overtake(*priority);
  for (Pending* operation : fusion_.TakeReleased()) scheduler_.Add(operation);
  while (const auto batch = scheduler_.Next(now)) {
    GW_TRY(Run(*batch));
    if (batch->slice + 1 < batch->slices) continue;
    for (Pending* operation : batch->operations) Retire(*operation);
  }
  return absl::OkStatus();
}

absl::Status Sequencer::Run(const Scheduler::Batch& batch) {
  std::vector<RouteItem> items;
  items.reserve(batch.operations.size());
  for (const Pending* operation : batch.operations) {
    items.push_back({operation->pattern, batch.slice, batch.slices});
  }
  const std::string key = Encode(items);
  GW_ASSIGN(const auto found, (batch.order == 0 ? inline_routes_ : routes_).Find(key));
  fusion_.statistics().Add(
      found.hit ? FusionStatistics::kRouteCacheHits : FusionStatistics::kRouteCacheMisses,
      FusionStatistics::Of(batch.operations));

  const Pending& first = *batch.operations[0];
  if (batch.order == 0) {
    GW_ASSIGN(std::vector<std::string> outputs, RunInline(*found.route, first));
    for (size_t p = 0; p < outputs.size(); ++p) {
      mail_.Conclude(first.parties[p].rank, {first.parties[p].submission.token, 0,
                                             std::move(outputs[p]), first.pattern.root});
    }
    return absl::OkStatus();
  }
  for (size_t p = 0; p < first.parties.size(); ++p) {
    Order order{.id = batch.order, .route = key, .tickets = tickets_};
    for (const Pending* operation : batch.operations) {
      order.tokens.push_back(operation->parties[p].submission.token);
    }
    mail_.To(first.parties[p].rank, key.size()).orders.push_back(std::move(order));
  }
  for (size_t lane = 0; lane < tickets_.size(); ++lane) {
    if (found.route->lanes[lane].announcer >= 0) ++tickets_[lane];
  }
  return absl::OkStatus();
}

absl::Status Sequencer::Change(const v1::FusionRequest& request) {
  std::optional<Collective> collective;
  if (!request.flush().empty()) {
    GW_ASSIGN(collective, ParseCollective(request.flush()));
  }
  const auto what_ranks_know = [&] { return std::pair(fusion_.enabled(), fusion_.fuses()); };
  const auto before = what_ranks_know();
  GW_TRY(fusion_.Configure(request.policy()));
  for (int rank = 0; what_ranks_know() != before && rank < size(); ++rank) mail_.To(rank);
  if (!request.has_flush()) return absl::OkStatus();
  fusion_.Flush(collective);
  for (const auto& [id, operation] : operations_) {
    if (!collective || operation->first().signature.collective == *collective) {
      operation->flushed = true;
    }
  }
  return absl::OkStatus();
}

v1::FusionStatus Sequencer::Status() const {
  v1::FusionStatus status = fusion_.Status();
  CountPending(operations_, status);
  return status;
}

Downward Sequencer::TakeMail(int rank) {
  Downward message = mail_.Take(rank);
  message.enabled = fusion_.enabled();
  message.fuses = fusion_.fuses();
  return message;
}

}  // namespace gradweld
