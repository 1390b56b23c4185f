#include "common/core/protocol.h"

#include "common/core/text.h"

namespace gradweld {

const char* NameOf(Action action) {
  switch (action) {
    case Action::kMeet:
      return "meeting";
    case Action::kMeasure:
      return "measuring the gradient";
    case Action::kShip:
      return "shipping of gradients";
    case Action::kStep:
      return "optimizer step";
    case Action::kLoadState:
      return "loading optimizer state";
    case Action::kReadSteps:
    case Action::kReadState:
      return "reading optimizer state";
    case Action::kReadReport:
      return "reading last_step";
  }
  return "an unknown operation";
}

std::string Proposal::Title() const {
  return name.empty() ? NameOf(action) : Printable(name.substr(0, 200));
}

std::vector<Phase> PhasesOf(const Proposal& proposal, const RouteSpec& spec) {
  if (!ReadsGradients(proposal.action)) return {};
  if (proposal.action != Action::kStep) return {{.work = Phase::kPrepare, .inputs = true}};
  if (proposal.shipped) {
    std::vector<Phase> phases{{.work = Phase::kUpdate, .inputs = false}};
    if (proposal.clips || proposal.scaled) {
      phases.insert(phases.begin(), {.work = Phase::kPrepare, .inputs = false});
    }
    return phases;
  }
  if (!proposal.clips || proposal.measured) return {{.work = Phase::kUpdate, .inputs = true}};
  // Where no sum is kept, the one rank lends its gradients a second time.
  return {{.work = Phase::kPrepare, .inputs = true},
          {.work = Phase::kUpdate, .inputs = !spec.keeps_sum}};
}

std::vector<uint8_t> TensorsWithPlane(const RouteSpec& spec, std::vector<uint8_t> chosen,
                                      int plane) {
  for (int t = 0; t < std::ssize(chosen); ++t) {
    if (chosen[t] != 0 && !spec.HasPlane(t, plane)) chosen[t] = 0;
  }
  return chosen;
}

}  // namespace gradweld
