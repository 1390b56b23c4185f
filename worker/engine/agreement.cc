#include "worker/engine/agreement.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "common/core/text.h"

namespace gradweld {
namespace {

// The shortest text that reads back as the same number, so that two that differ look different.
std::string Show(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

std::string Title(const Proposal& proposal) {
  if (proposal.name.empty()) return NameOf(proposal.action);
  return absl::StrCat(NameOf(proposal.action), " \"", Printable(proposal.name.substr(0, 200)),
                      "\"");
}

std::string Show(bool value) { return value ? "True" : "False"; }

std::optional<std::string> DescribeDifference(const Proposal& a, int rank, const Proposal& b) {
  std::optional<std::string> first;
  const auto compare = [&](const auto& what, const auto& of_a, const auto& of_b) {
    if (!first && of_a != of_b) first = BothSides(what, 0, of_a, rank, of_b);
  };
  const auto limit = [](const Proposal& p) { return p.clips ? Show(p.max_grad_norm) : "None"; };
  compare("max_grad_norm", limit(a), limit(b));
  compare("the number of parameter groups", a.groups.size(), b.groups.size());
  for (size_t g = 0; !first && g < a.groups.size(); ++g) {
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
  return first;
}

bool FitsStep(const Proposal& step, const RouteSpec& spec, int world_size) {
  const size_t tensors = spec.tensors.size();
  if (step.present.size() != tensors || step.group_of.size() != tensors) return false;
  if (step.clips && world_size > 1 && !spec.keeps_sum) return false;
  for (size_t t = 0; t < tensors; ++t) {
    const int group = step.group_of[t];
    if (group < 0 && step.present[t] == 0) continue;
    if (group < 0 || group >= std::ssize(step.groups) ||
        MomentsNeeded(spec.rule, step.groups[group]) > spec.tensors[t].moments) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::Status CheckProposal(const Proposal& proposal, const RouteSpec& spec, int world_size) {
  bool fits = true;
  if (proposal.action == Action::kStep) fits = FitsStep(proposal, spec, world_size);
  if (proposal.action == Action::kLoadState) fits = proposal.steps.size() == spec.tensors.size();
  if (fits) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(NameOf(proposal.action), ": its arguments do not fit its tensors"));
}

absl::Status CheckAgreement(std::span<const Proposal> proposals,
                            std::span<const RouteSpec* const> specs) {
  const Proposal& first = proposals[0];
  for (int rank = 1; rank < std::ssize(proposals); ++rank) {
    const Proposal& other = proposals[rank];
    if (other.action != first.action || other.name != first.name) {
      return absl::InvalidArgumentError(
          BothSides("the next operation", 0, Title(first), rank, Title(other)) +
          ". Every rank must run the same operations in the same order.");
    }
    const std::optional<std::string> difference =
        other.route == first.route ? DescribeDifference(first, rank, other)
                                   : DescribeDifference(0, *specs[0], rank, *specs[rank]);
    if (difference) {
      return absl::InvalidArgumentError(
          absl::StrCat(Title(first), ": ", *difference, ". It must be the same on every rank."));
    }
    const auto [sample, _] = std::ranges::mismatch(first.samples, other.samples, {},
                                                   &WeightSample::bytes, &WeightSample::bytes);
    if (sample != first.samples.end()) {
      return absl::InvalidArgumentError(absl::StrCat(
          Title(first), ": the weights of tensor ", sample->tensor,
          " differ between rank 0 and rank ", rank,
          ". Load or edit weights alike on every rank, or before building the optimizer."));
    }
  }
  return absl::OkStatus();
}

std::vector<uint8_t> ActiveTensors(std::span<const Proposal> proposals, const RouteSpec& spec) {
  const bool step = proposals[0].action == Action::kStep;
  std::vector<uint8_t> active(spec.tensors.size(), step ? 0 : 1);
  if (!step) return active;
  for (const Proposal& proposal : proposals) {
    for (size_t t = 0; t < active.size(); ++t) active[t] |= proposal.present[t];
  }
  return active;
}

}  // namespace gradweld
