#include "worker/engine/agreement.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include "common/core/text.h"

namespace gradweld {
namespace {

// The shortest text that reads back as the same number, so that two that differ look different.
std::string Show(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

std::string Show(bool value) { return value ? "True" : "False"; }

std::optional<std::string> DescribeDifference(int speaker, const Proposal& a, int rank,
                                              const Proposal& b) {
  std::optional<std::string> first;
  const auto compare = [&](const auto& what, const auto& of_a, const auto& of_b) {
    if (!first && of_a != of_b) first = BothSides(what, speaker, of_a, rank, of_b);
  };
  const auto limit = [](const Proposal& p) { return p.clips ? Show(p.max_grad_norm) : "None"; };
  compare("overlap", Show(a.shipped), Show(b.shipped));
  if (a.shipped && !b.idle) compare("the loss scale", a.loss_scale, b.loss_scale);
  if (!first && a.passes != b.passes) {
    first = absl::StrCat("rank ", speaker, " and rank ", rank, " have shipped different gradients");
  }
  if (!b.idle) compare("max_grad_norm", limit(a), limit(b));
  compare("the number of parameter groups", a.groups.size(), b.groups.size());
  for (size_t g = 0; !first && !b.idle && g < a.groups.size(); ++g) {
    GroupOptions::ForEach([&](const char* name, auto member) {
      if (a.groups[g].*member == b.groups[g].*member) return;
      compare(absl::StrCat(name, " of parameter group ", g), Show(a.groups[g].*member),
              Show(b.groups[g].*member));
    });
  }
  const auto [x, y] = std::ranges::mismatch(a.group_of, b.group_of);
  if (x != a.group_of.end() && y != b.group_of.end()) {
    compare(absl::StrCat("the parameter group of tensor ", x - a.group_of.begin()), *x, *y);
  }
  if (a.action == Action::kLoadState &&
      (a.present != b.present || a.steps != b.steps || a.checksum != b.checksum)) {
    first = absl::StrCat("the state that was loaded or edited differs between rank ", speaker,
                         " and rank ", rank);
  }
  return first;
}

std::string Drift(const RouteSpec& spec, int tensor, int rank_a, int rank_b) {
  return absl::StrCat(
      "the weights of tensor ", tensor, " differ between rank ", rank_a, " and rank ", rank_b,
      ". It is a ", Describe(spec.tensors[tensor]),
      ". Load or edit weights alike on every rank, or before building the optimizer.");
}

bool FitsStep(const Proposal& step, const RouteSpec& spec, int world_size) {
  const size_t tensors = spec.tensors.size();
  if (step.group_of.size() != tensors) return false;
  const bool alone = step.measured || step.action == Action::kMeasure;
  if (world_size > 1 && (alone || (step.clips && !spec.keeps_sum))) return false;
  const auto is_known = [&](const WeightSample& sample) {
    return sample.tensor >= 0 && std::cmp_less(sample.tensor, tensors);
  };
  if (!std::ranges::all_of(step.samples, is_known)) return false;
  for (size_t t = 0; t < tensors; ++t) {
    const int group = step.group_of[t];
    if (group < 0 && step.present[t] == 0) continue;
    if ((step.idle && !step.shipped && step.present[t] != 0) || group < 0 ||
        group >= std::ssize(step.groups) ||
        MomentsNeeded(spec.rule, step.groups[group]) > spec.tensors[t].moments) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::Status CheckProposal(const Proposal& proposal, const RouteSpec& spec, int world_size) {
  const Action action = proposal.action;
  bool fits = action == Action::kReadSteps || action == Action::kReadReport ||
              proposal.present.size() == spec.tensors.size();
  if (ReadsGradients(action) && action != Action::kShip) {
    fits = fits && FitsStep(proposal, spec, world_size);
  }
  if (action == Action::kShip || proposal.shipped) {
    fits = fits && spec.keeps_sum && proposal.passes.size() == spec.tensors.size();
  }
  fits = fits && (proposal.turn.empty() || proposal.turn.size() == spec.tensors.size());
  if (action == Action::kLoadState) fits = fits && proposal.steps.size() == spec.tensors.size();
  if (fits) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(NameOf(proposal.action), ": its arguments do not fit its tensors"));
}

absl::Status CheckAgreement(std::span<const Proposal> proposals,
                            std::span<const RouteSpec* const> specs) {
  const int speaker = Speaker(proposals);
  const Proposal& first = proposals[speaker];
  for (int rank = 0; rank < std::ssize(proposals); ++rank) {
    const Proposal& other = proposals[rank];
    if (rank == speaker) continue;
    if (other.action != first.action || other.name != first.name) {
      return absl::InvalidArgumentError(
          BothSides("the next operation", speaker, first.Title(), rank, other.Title()) +
          ". Every rank must run the same operations in the same order.");
    }
    const std::optional<std::string> difference =
        other.route == first.route
            ? DescribeDifference(speaker, first, rank, other)
            : DescribeDifference(speaker, *specs[speaker], rank, *specs[rank]);
    if (difference) {
      return absl::InvalidArgumentError(
          absl::StrCat(first.Title(), ": ", *difference, ". It must be the same on every rank."));
    }
    const auto [sample, _] = std::ranges::mismatch(first.samples, other.samples, {},
                                                   &WeightSample::bytes, &WeightSample::bytes);
    if (first.action == Action::kStep && !other.idle && sample != first.samples.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat(first.Title(), ": ", Drift(*specs[speaker], sample->tensor, speaker, rank)));
    }
  }
  return absl::OkStatus();
}

int Speaker(std::span<const Proposal> proposals) {
  return static_cast<int>(
      (std::ranges::find(proposals, false, &Proposal::idle) - proposals.begin()) %
      std::ssize(proposals));
}

std::vector<uint8_t> ActiveTensors(std::span<const Proposal> proposals) {
  std::vector<uint8_t> active = proposals[0].present;
  for (const Proposal& proposal : proposals.subspan(1)) {
    for (size_t t = 0; t < active.size(); ++t) active[t] |= proposal.present[t];
  }
  if (proposals[0].action != Action::kShip) return active;
  for (const Proposal& proposal : proposals) {
    for (size_t t = 0; !proposal.waits && t < active.size(); ++t) active[t] &= proposal.present[t];
  }
  return active;
}

Audit AuditOf(std::span<const Proposal> proposals, const RouteSpec& spec, uint32_t turn) {
  constexpr int64_t kSmallModelBytes = 8 << 20;
  constexpr uint32_t kPeriod = 16;
  if (proposals.size() == 1 || proposals[0].action != Action::kStep) return {};
  int64_t bytes = 0;
  for (const TensorSpec& tensor : spec.tensors) bytes += tensor.bytes();
  const bool whole = bytes <= kSmallModelBytes || std::ranges::any_of(proposals, &Proposal::edited);
  return {whole ? 1 : kPeriod, turn};
}

std::string DescribeDrift(std::span<const std::vector<uint64_t>> checksums, const Shard& shard,
                          const RouteSpec& spec) {
  int first = -1;
  for (int rank = 0; rank < std::ssize(checksums); ++rank) {
    if (checksums[rank].size() != shard.size()) continue;
    if (first < 0) first = rank;
    const auto [own, _] = std::ranges::mismatch(checksums[rank], checksums[first]);
    if (own == checksums[rank].end()) continue;
    return absl::StrCat(NameOf(Action::kStep), ": ",
                        Drift(spec, shard[own - checksums[rank].begin()].tensor, first, rank),
                        " This step was taken from a mixture of the ranks' weights.");
  }
  return "";
}

}  // namespace gradweld
