#include "worker/engine/execution.h"

#include "common/transport/message.h"
#include "worker/engine/agreement.h"

namespace gradweld {

Execution::Execution(Workbench& bench, RankLinks& links, const LaneRoute& route,
                     std::span<const Proposal> proposals, const Verdict& verdict)
    : bench_(bench),
      links_(links),
      route_(route),
      proposals_(proposals),
      agreed_(proposals[Speaker(proposals)]),
      verdict_(verdict),
      keeps_sum_(!verdict.phases.back().inputs),
      direct_(proposals.size() == 1 && !keeps_sum_),
      shipped_(bench, route, agreed_.passes, links.size()),
      views_(proposals.size()) {
  if (const int lender = links.Lender(); lender >= 0) local_ = proposals[lender].local;
  for (const Proposal& proposal : proposals) sums_.factors.push_back(1 / proposal.loss_scale);
  sums_.loss_scale = reinterpret_cast<const float*>(local_.loss_scale);
  sums_.divisor = static_cast<float>(proposals.size());
}

Task Execution::Run() {
  if (links_.Lender() >= 0) GW_CO_TRY(bench_.device().Adopt(local_.cuda_stream));
  const Bytes squares = BytesOf(&bench_.ledger()->squares);
  if (agreed_.action == Action::kShip) co_return co_await RunPhase(verdict_.phases[0]);
  if (agreed_.action == Action::kMeasure) {
    GW_CO_TRY(co_await RunPhase(verdict_.phases[0]));
    GW_CO_TRY(LostRank(0, co_await Send(links_[0].tensors(), squares)));
    GW_CO_TRY(co_await links_.Flush());
    co_return bench_.ClearSquares();
  }
  if (agreed_.measured) GW_CO_TRY(LostRank(0, co_await Receive(links_[0].tensors(), squares)));
  if (agreed_.remeasure) GW_CO_TRY(bench_.ClearSquares());
  for (const Phase phase : verdict_.phases) {
    if (phase.updates()) GW_CO_TRY(Decide());
    if (phase.updates() && agreed_.shipped && route_.lane == 0) GW_CO_TRY(co_await Announce());
    if (phase.updates() || phase.inputs || agreed_.remeasure) GW_CO_TRY(co_await RunPhase(phase));
    if (phase.work == Phase::kPrepare && route_.route->InvolvedLanes() > 1) {
      GW_CO_TRY(co_await ExchangeSquares());
    }
  }
  co_return co_await Conclude();
}

Task Execution::RunPhase(Phase phase) {
  const int source = verdict_.source;
  const auto borrow = [&](int rank) {
    return views_[rank].empty() || links_[rank].tensors().TryBorrow(views_[rank]);
  };
  const auto send = [&](int rank) { return links_[rank].tensors().TrySend(results_); };
  const auto release = [&](int rank) {
    if (!views_[rank].empty()) links_[rank].tensors().Release();
  };

  for (Chunks chunks(route_.shard(), verdict_.active, verdict_.chunk_elements, verdict_.turn);
       chunks.Next();) {
    Expect(phase, chunks.parts());
    GW_CO_TRY(co_await links_.ForAll(borrow, source));
    Sort(phase, chunks.parts());
    GW_CO_TRY(Compute(phase, chunks.parts()));
    for (int rank = 0; rank < links_.size(); ++rank) {
      bench_.counters().Received(links_[rank].tensors(), views_[rank]);
      if (phase.updates()) bench_.counters().Sent(links_[rank].tensors(), results_);
      if (rank != source) release(rank);
    }
    // The results are in the source's memory, so that is released last.
    if (phase.updates()) GW_CO_TRY(co_await links_.ForAll(send, source));
    release(source);
  }
  co_return co_await links_.Flush();
}

void Execution::Expect(const Phase& phase, const std::vector<Part>& parts) {
  for (int rank = 0; rank < links_.size(); ++rank) {
    std::vector<Bytes>& views = views_[rank];
    views.clear();
    const auto expect = [&](const Part& part) {
      views.emplace_back(static_cast<std::byte*>(nullptr), part.count * SizeOf(TypeOf(part)));
    };
    for (const Part& part : parts) {
      if (phase.inputs && Contributes(rank, part.tensor)) expect(part);
    }
    for (const Part& part : parts) {
      if (phase.updates() && rank == verdict_.source) expect(part);
    }
  }
}

void Execution::Sort(const Phase& phase, const std::vector<Part>& parts) {
  const int ranks = links_.size();
  sums_.terms.assign(parts.size() * ranks, nullptr);
  for (int rank = 0; phase.inputs && rank < ranks; ++rank) {
    auto view = views_[rank].begin();
    for (size_t i = 0; i < parts.size(); ++i) {
      if (Contributes(rank, parts[i].tensor)) sums_.terms[i * ranks + rank] = (view++)->data();
    }
  }
  // Results replace the source's weights.
  const std::vector<Bytes>& views = views_[verdict_.source];
  if (phase.updates()) results_.assign(views.end() - std::ssize(parts), views.end());
}

absl::Status Execution::Compute(const Phase& phase, const std::vector<Part>& parts) {
  if (agreed_.action == Action::kShip) return shipped_.Add(parts, sums_);
  if (phase.work == Phase::kPrepare && agreed_.shipped) return shipped_.Measure(parts);
  if (phase.work == Phase::kPrepare) return Sum(SumTable::kKept, parts);
  if (!direct_ && !keeps_sum_) GW_TRY(Sum(SumTable::kScratch, parts));
  return Update(parts);
}

absl::Status Execution::Sum(SumTable::Output output, const std::vector<Part>& parts) {
  std::byte* scratch = route_.scratch.data();
  sums_.output = output;
  sums_.squares = output == SumTable::kKept ? &bench_.ledger()->squares : nullptr;
  sums_.rows.clear();
  for (const Part& part : parts) {
    void* out = nullptr;
    if (output == SumTable::kScratch) {
      out = std::exchange(scratch, scratch + RoundUp(part.count, kPaddingElements) *
                                                 route_.store.slice(part.slice).element_bytes);
    } else if (keeps_sum_) {
      out = route_.store.At(route_.store.slice(part.slice).sum, part);
    }
    sums_.rows.push_back({out, part.count, TypeOf(part)});
  }
  return bench_.kernels().Sum(sums_);
}

Task Execution::ExchangeSquares() {
  ExactSum squares{};
  ExactSum* const on_device = &bench_.ledger()->squares;
  const Bytes bytes = BytesOf(&squares);
  GW_CO_TRY(bench_.device().CopyNow(&squares, on_device, sizeof squares));
  const auto send = [&](int rank) { return links_[rank].host().TrySend({&bytes, 1}); };
  GW_CO_TRY(co_await links_.ForAll(send));
  const int source = verdict_.source;
  GW_CO_TRY(LostRank(source, co_await Receive(links_[source].host(), bytes)));
  co_return bench_.device().CopyNow(on_device, &squares, sizeof squares);
}

Task Execution::Announce() {
  Ruling ruling;
  GW_CO_TRY(
      bench_.device().CopyNow(&ruling.report, &bench_.ledger()->report, sizeof ruling.report));
  ruling.skips = *bench_.skips();
  const std::string message = Encode(ruling);
  co_return co_await TellAll(message);
}

Task Execution::Conclude() {
  if (route_.lane != 0 && verdict_.audit.period == 0) co_return absl::OkStatus();
  std::vector<std::vector<uint64_t>> checksums(verdict_.audit.period != 0 ? links_.size() : 0);
  for (int rank = 0; rank < std::ssize(checksums); ++rank) {
    GW_CO_TRY(LostRank(rank, co_await ReceiveDecoded(links_[rank].host(), &checksums[rank])));
  }
  const std::string epilogue =
      Encode(Epilogue{.skips = std::atomic_ref(*bench_.skips()).load(std::memory_order_relaxed),
                      .drift = DescribeDrift(checksums, route_.shard(), route_.spec())});
  co_return co_await TellAll(epilogue);
}

Task Execution::TellAll(const std::string& message) {
  for (int turn = 1, lender = links_.Lender(); turn <= links_.size(); ++turn) {
    const int rank = (lender + turn) % links_.size();
    GW_CO_TRY(LostRank(rank, co_await SendMessage(links_[rank].host(), message)));
  }
  co_return absl::OkStatus();
}

absl::Status Execution::Decide() {
  DecisionTable table{
      .terms = {.rule = route_.spec().rule,
                .clips = agreed_.clips,
                .max_grad_norm = agreed_.max_grad_norm,
                .found_inf_on_device = reinterpret_cast<const float*>(local_.found_inf),
                .unscale = direct_ || agreed_.shipped ? 1 / agreed_.loss_scale : 1,
                .loss_scale_on_device = direct_ ? sums_.loss_scale : nullptr,
                .scaled_squares = agreed_.scaled},
      .groups = agreed_.groups,
      .ledger = bench_.ledger(),
      .skips = bench_.skips()};
  for (const Proposal& proposal : proposals_) table.terms.found_inf |= proposal.found_inf;
  const Shard& shard = route_.shard();
  table.rows.reserve(shard.size());
  for (int i = 0; i < std::ssize(shard); ++i) {
    if (verdict_.active[shard[i].tensor] == 0) continue;
    const SliceState& state = route_.store.slice(i);
    table.rows.push_back(
        {state.header, agreed_.group_of[shard[i].tensor], state.element_bytes == sizeof(double)});
  }
  return bench_.kernels().Decide(table);
}

absl::Status Execution::Update(const std::vector<Part>& parts) {
  updates_.resize(parts.size());
  int64_t elements = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const SliceState& state = route_.store.slice(part.slice);
    UpdateRow& row = updates_[i];
    row = {.header = state.header,
           .weight = results_[i].data(),
           .count = part.count,
           .kind = {VariantOf(route_.spec().rule, agreed_.groups[agreed_.group_of[part.tensor]]),
                    TypeOf(part), !direct_}};
    if (direct_) {
      row.gradient = sums_.terms[i];
    } else if (agreed_.shipped) {
      const KeptSums::Place sum = shipped_.Find(part);
      row.gradient = sum.data;
      row.kind.summed = sum.type == PrecisionOf(sum.type);
    } else {
      row.gradient = keeps_sum_ ? route_.store.At(state.sum, part) : sums_.rows[i].out;
    }
    for (int p = 0; p < kPlanes; ++p) row.planes[p] = route_.store.At(state.planes[p], part);
    elements += part.count;
  }
  bench_.counters().updated_elements.fetch_add(elements, std::memory_order_relaxed);
  return bench_.kernels().Update(updates_);
}

}  // namespace gradweld
