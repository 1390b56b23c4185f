#include "worker/engine/lane.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/transport/ipc.h"
#include "common/transport/message.h"
#include "worker/engine/agreement.h"
#include "worker/engine/execution.h"
#include "worker/engine/state_transfer.h"

namespace gradweld {
namespace {

constexpr std::chrono::seconds kPatienceWithShipments(1);

Verdict Refusal(const absl::Status& reason) {
  return {.code = reason.raw_code(), .refusal = MessageOf(reason)};
}

// Sums that pass through the scratch must fit it. And weights that are awaited one by one must not
// all come in one chunk, as they would over a Link without a limit.
bool NeedsShortChunks(const Proposal& agreed, const Verdict& verdict) {
  constexpr int64_t kLongChunk = 1 << 24;
  for (size_t t = 0; agreed.action == Action::kShip && t < agreed.passes.size(); ++t) {
    if (agreed.passes[t] > 0 && verdict.active[t] != 0) return true;
  }
  if (agreed.action == Action::kShip) return false;
  if (agreed.shipped) return verdict.chunk_elements > kLongChunk;
  return !verdict.phases.empty() && verdict.phases.back().inputs;
}

int64_t StateChunkLimit(const Link& link, const LaneRoute& route) {
  return std::min(ChunkLimitOf(link, route.widest_element), kStateChunkElements);
}

}  // namespace

Lane::Lane(int index, int world_size, const Streams& streams, std::unique_ptr<Workbench> bench,
           Hooks hooks)
    : index_(index),
      streams_(streams),
      bench_(std::move(bench)),
      home_(*streams[seat().stream()]),
      hooks_(std::move(hooks)),
      links_(world_size),
      proposals_(world_size) {}

Task Lane::Serve(int rank, std::unique_ptr<Link> link) {
  const Held counted(bench_->counters().links, 1);
  TensorLink own(std::move(link));
  const absl::Status opened = co_await Open(own);
  const Held buffers(bench_->counters().buffer_bytes, own.tensors().buffer_bytes());
  links_.Set(rank, &own);
  Proposal& proposal = proposals_[rank];
  while (true) {
    absl::Status status = opened;
    if (status.ok()) status = co_await ReceiveDecoded(own.host(), &proposal);
    if (absl::IsUnavailable(status)) break;
    if (!status.ok()) {
      status = LostRank(rank, status);
    } else if (IsCollective(proposal.action)) {
      status = co_await Meet(rank);
    } else {
      status = LostRank(rank, co_await AnswerAlone(rank, proposal));
    }
    if (!status.ok()) {
      hooks_.fail_job(status);
      co_await UntilCancelled();
    }
  }
  // The coordinator knows whether it left or died. Meanwhile the others may still read the state.
  if (departed_ < 0) departed_ = rank;
  links_.Set(rank, nullptr);
  co_return absl::OkStatus();
}

Task Lane::Open(TensorLink& link) {
  if (link.host().lends()) seat().Anchor();
  co_return co_await link.OpenAtLane(bench_->device(), seat().memory(), seat().pinned(),
                                     links_.size(), kMostIpcScale);
}

Task Lane::FollowSeat() {
  Stream& here = links_[0].host().stream();
  Stream& there = *streams_[seat().stream()];
  if (&here == &there || links_.Lender() >= 0) co_return absl::OkStatus();
  links_.MoveTo(there);
  co_return co_await tasks_.Move(here, there);
}

// The last rank to arrive runs the operation for all.
Task Lane::Meet(int rank) {
  const uint64_t round = round_;
  if (++waiting_ == links_.size()) {
    GW_CO_TRY(co_await FollowSeat());
    GW_CO_TRY(co_await RunCollective());
    waiting_ = 0;
    ++round_;
    co_return absl::OkStatus();
  }
  const bool is_optional = index_ == 0 && proposals_[rank].IsOptional();
  const Stream::Clock::time_point due = Stream::Clock::now() + kPatienceWithShipments;
  co_await Until([&] {
    if (round_ != round || departed_ >= 0) return true;
    if (!is_optional || waiting_ == links_.size()) return false;
    links_[rank].host().stream().WakeAt(due);
    return Stream::Clock::now() >= due;
  });
  if (round_ != round) co_return absl::OkStatus();
  --waiting_;
  if (departed_ < 0) {
    const Verdict later = Refusal(absl::CancelledError("the other ranks have nothing to ship"));
    co_return LostRank(rank, co_await Answer(rank, later));
  }
  const Verdict refusal = Refusal(absl::UnavailableError(
      absl::StrCat(proposals_[rank].Title(), ": rank ", departed_,
                   " has exited or was killed, and the others cannot go on without it")));
  co_return LostRank(rank, co_await Answer(rank, refusal));
}

absl::StatusOr<std::shared_ptr<const LaneRoute>> Lane::FindRoute(const Proposal& proposal) const {
  if (proposal.action == Action::kMeet) {
    return std::make_shared<const LaneRoute>(LaneRoute{std::make_shared<const Route>()});
  }
  std::shared_ptr<const LaneRoute> route = hooks_.find_route(proposal.route);
  if (!route) return absl::NotFoundError(absl::StrCat("the job has no route ", proposal.route));
  GW_TRY(CheckProposal(proposal, route->spec(), links_.size()));
  return route;
}

absl::StatusOr<std::shared_ptr<const LaneRoute>> Lane::Agree() const {
  std::vector<std::shared_ptr<const LaneRoute>> routes;
  std::vector<const RouteSpec*> specs;
  for (const Proposal& proposal : proposals_) {
    GW_ASSIGN(routes.emplace_back(), FindRoute(proposal));
    specs.push_back(&routes.back()->spec());
  }
  GW_TRY(CheckAgreement(proposals_, specs));
  return routes[0];
}

Verdict Lane::Accept(const LaneRoute& route) const {
  const int speaker = Speaker(proposals_);
  const Proposal& agreed = proposals_[speaker];
  const int lender = links_.Lender();
  const int nearest = lender >= 0 ? lender : index_ % links_.size();
  Verdict verdict{.source = proposals_[nearest].idle ? speaker : nearest,
                  .chunk_elements = links_.ChunkLimit(route.widest_weight),
                  .turn = agreed.turn,
                  .phases = PhasesOf(agreed, route.spec()),
                  .clips = agreed.clips,
                  .audit = AuditOf(proposals_, route.spec(), steps_)};
  if (agreed.action == Action::kMeet) {
    for (const Proposal& proposal : proposals_) verdict.notes.push_back(proposal.note);
  } else {
    verdict.active = ActiveTensors(proposals_);
  }
  if (agreed.action == Action::kLoadState) {
    verdict.chunk_elements = StateChunkLimit(links_[verdict.source].host(), route);
  } else if (route.scratch.size() > 0 && NeedsShortChunks(agreed, verdict)) {
    verdict.chunk_elements =
        std::min(verdict.chunk_elements, route.scratch.size() / route.widest_element);
  }
  verdict.settled = std::ranges::all_of(proposals_, &Proposal::waits) &&
                    std::ranges::count(verdict.active, 1) == 0;
  return verdict;
}

Task Lane::RunCollective() {
  const Stream::Busy busy(links_[0].host().stream());
  const Proposal& agreed = proposals_[0];
  const absl::StatusOr<std::shared_ptr<const LaneRoute>> route = Agree();
  const Verdict verdict = route.ok() ? Accept(**route) : Refusal(route.status());
  const std::string answer = Encode(verdict);
  for (int rank = 0; rank < links_.size(); ++rank) {
    GW_CO_TRY(LostRank(rank, co_await SendMessage(links_[rank].host(), answer)));
  }
  if (!route.ok() || agreed.action == Action::kMeet) co_return absl::OkStatus();
  if (agreed.action == Action::kShip && verdict.settled) co_return absl::OkStatus();

  seat().CountRun();
  if (agreed.action == Action::kLoadState) {
    const int source = verdict.source;
    co_return LostRank(source, co_await ReceiveState(*bench_, links_[source].host(), **route,
                                                     verdict, agreed.steps));
  }
  if (agreed.action == Action::kStep) ++steps_;
  Execution execution(*bench_, links_, **route, proposals_, verdict);
  co_return co_await execution.Run();
}

Task Lane::AnswerAlone(int rank, const Proposal& proposal) {
  const absl::StatusOr<std::shared_ptr<const LaneRoute>> route = FindRoute(proposal);
  Verdict verdict = Refusal(route.status());
  if (!route.ok()) co_return co_await Answer(rank, verdict);

  if (proposal.action == Action::kReadReport) {
    StepReport& report = verdict.report;
    GW_CO_TRY(bench_->device().CopyNow(&report, &bench_->ledger()->report, sizeof report));
    verdict.skips = *bench_->skips();
    co_return co_await Answer(rank, verdict);
  }
  if (proposal.action == Action::kReadSteps) {
    absl::StatusOr<std::vector<int64_t>> steps = ReadSteps(*bench_, **route);
    GW_CO_TRY(steps.status());
    verdict.steps = *std::move(steps);
    co_return co_await Answer(rank, verdict);
  }
  Link& link = links_[rank].host();
  verdict.active = proposal.present;
  verdict.chunk_elements = StateChunkLimit(link, **route);
  GW_CO_TRY(co_await Answer(rank, verdict));
  co_return co_await SendState(*bench_, link, **route, verdict);
}

Task Lane::Answer(int rank, const Verdict& verdict) {
  const std::string answer = Encode(verdict);
  co_return co_await SendMessage(links_[rank].host(), answer);
}

}  // namespace gradweld
