#include "worker/collectives/fusion.h"

#include <algorithm>

namespace gradweld {
namespace {

// The adaptive strategy may lower each limit to this fraction of the policy's.
constexpr double kLeastFraction = 1.0 / 16;
constexpr double kNewestWeight = 0.25;

// `fraction` of a limit, within the adaptive strategy's range.
int64_t Lower(int64_t limit, double fraction) {
  if (fraction >= 1) return limit;
  return std::max<int64_t>(1, static_cast<double>(limit) * std::max(fraction, kLeastFraction));
}

}  // namespace

absl::Status Fusion::Configure(const v1::FusionPolicy& changes) {
  v1::FusionPolicy policy = policy_;
  policy.MergeFrom(changes);
  GW_TRY(CheckFusionPolicy(policy));
  if (policy.SerializeAsString() == policy_.SerializeAsString()) return absl::OkStatus();
  LetGo(std::nullopt);
  Apply(std::move(policy));
  return absl::OkStatus();
}

void Fusion::Apply(v1::FusionPolicy policy) {
  policy_ = std::move(policy);
  strategy_ = ParseStrategy(policy_.strategy()).value_or(Strategy::kSize);
  SetLimits();
}

// An adaptive group is what the job moves in half of the policy's delay: enough to hide the cost of
// a transfer, and no more, so that transfers start early. It is not kept open for longer than it
// would take to move.
void Fusion::SetLimits() {
  tuned_ = {policy_.max_bytes(), policy_.max_operations(), absl::Seconds(policy_.max_delay()),
            policy_.alignment()};
  const bool adaptive = strategy_ == Strategy::kAdaptive;
  if (adaptive && transfer_seconds_ > 0) {
    const double transfers = policy_.max_delay() / 2 / transfer_seconds_;
    const auto tune = [&](int64_t& limit, double each) {
      limit = Lower(limit, transfers * each / static_cast<double>(limit));
    };
    tune(tuned_.bytes, transfer_bytes_);
    tune(tuned_.count, transfer_operations_);
    const double seconds = static_cast<double>(tuned_.bytes) / transfer_bytes_ * transfer_seconds_;
    tuned_.delay = std::clamp(absl::Seconds(seconds), tuned_.delay * kLeastFraction, tuned_.delay);
  }
  limits_ = {.alignment = tuned_.alignment};
  if (adaptive || strategy_ == Strategy::kSize) limits_.bytes = tuned_.bytes;
  if (adaptive || strategy_ == Strategy::kCount) limits_.count = tuned_.count;
  if (adaptive || strategy_ == Strategy::kTime) limits_.delay = tuned_.delay;
}

void Fusion::Measured(int64_t bytes, int64_t operations, absl::Duration time) {
  const double weight = transfer_seconds_ == 0 ? 1 : kNewestWeight;
  transfer_bytes_ += weight * (static_cast<double>(bytes) - transfer_bytes_);
  transfer_operations_ += weight * (static_cast<double>(operations) - transfer_operations_);
  transfer_seconds_ += weight * (std::max(absl::ToDoubleSeconds(time), 1e-6) - transfer_seconds_);
  if (strategy_ == Strategy::kAdaptive) SetLimits();
}

Fusion::Open& Fusion::OpenFor(Collective collective) {
  return open_[policy_.unified() ? 0 : static_cast<size_t>(collective)];
}

void Fusion::Add(Pending* operation, absl::Time now) {
  const Collective collective = operation->pattern.collective;
  statistics_.Add(FusionStatistics::kOperationsSubmitted, collective);
  statistics_.Add(FusionStatistics::kBytesSubmitted, collective, operation->bytes);
  const bool large = operation->bytes > policy_.max_bytes();
  if (collective == Collective::kBarrier) return Release({operation});
  if (large || operation->bytes < policy_.min_bytes()) {
    statistics_.Add(large ? FusionStatistics::kSkippedLarge : FusionStatistics::kSkippedSmall,
                    collective);
    return Release({operation});
  }
  // A group runs on every rank, and a send concerns two.
  if (RowOf(collective).pairwise()) return Release({operation});

  Open& open = OpenFor(collective);
  operation->offset = open.buffer.Add(operation, operation->bytes, limits_, now,
                                      [this](Buffer::Group group) { Sealed(std::move(group)); });
  const bool first = open.buffer.items().size() == 1;
  open.priority = first ? operation->priority : std::min(open.priority, operation->priority);
  if (!fuses()) Sealed(open.buffer.Seal(SealReason::kImmediate));
}

void Fusion::Sealed(Buffer::Group group) {
  statistics_.AddGroup(group.items, group.reason);
  const SealedGroup sealed{++last_group_, group.reason, group.bytes};
  for (Pending* operation : group.items) operation->group = sealed;
  if (policy_.overlap()) return Release(group.items);
  held_[sealed.id] = std::move(group.items);
}

void Fusion::Release(const std::vector<Pending*>& operations) {
  for (Pending* operation : operations) {
    operation->released = true;
    released_.push_back(operation);
  }
}

void Fusion::Hurry(const Pending& operation, SealReason reason) {
  if (operation.released) return;
  if (!operation.group) Sealed(OpenFor(operation.pattern.collective).buffer.Seal(reason));
  if (reason == SealReason::kFlush) {
    if (const auto group = held_.extract(operation.group->id)) Release(group.mapped());
    return;
  }
  for (const auto& [id, operations] : std::exchange(held_, {})) Release(operations);
}

FusionStatistics::Collectives Fusion::LetGo(std::optional<Collective> collective) {
  FusionStatistics::Collectives affected;
  const auto wanted = [&](const std::vector<Pending*>& operations) {
    const FusionStatistics::Collectives present = FusionStatistics::Of(operations);
    const bool is_wanted = collective ? present[static_cast<size_t>(*collective)] : present.any();
    if (is_wanted) affected |= present;
    return is_wanted;
  };
  for (Open& open : open_) {
    if (wanted(open.buffer.items())) Sealed(open.buffer.Seal(SealReason::kFlush));
  }
  for (auto group = held_.begin(); group != held_.end();) {
    const auto current = group++;
    if (wanted(current->second)) Release(held_.extract(current).mapped());
  }
  return affected;
}

void Fusion::Flush(std::optional<Collective> collective) {
  FusionStatistics::Collectives affected = LetGo(collective);
  if (collective) affected.set(static_cast<size_t>(*collective));
  statistics_.Add(FusionStatistics::kFlushes, affected);
}

void Fusion::Overtake(int32_t priority) {
  for (Open& open : open_) {
    if (policy_.overlap() && !open.buffer.empty() && open.priority < priority) {
      Sealed(open.buffer.Seal(SealReason::kPriority));
    }
  }
}

void Fusion::SealExpired(absl::Time now) {
  for (Open& open : open_) {
    if (open.buffer.deadline() <= now) Sealed(open.buffer.Seal(SealReason::kTime));
  }
}

absl::Time Fusion::NextDeadline() const {
  absl::Time deadline = absl::InfiniteFuture();
  for (const Open& open : open_) deadline = std::min(deadline, open.buffer.deadline());
  return deadline;
}

v1::FusionStatus Fusion::Status() const {
  v1::FusionStatus status;
  *status.mutable_policy() = policy_;
  status.set_max_bytes(tuned_.bytes);
  status.set_max_operations(tuned_.count);
  status.set_max_delay(absl::ToDoubleSeconds(tuned_.delay));
  if (transfer_seconds_ > 0) status.set_bytes_per_second(transfer_bytes_ / transfer_seconds_);
  statistics_.Report(status);
  return status;
}

}  // namespace gradweld
