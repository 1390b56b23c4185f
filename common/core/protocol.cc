#include "common/core/protocol.h"

namespace gradweld {

const char* NameOf(Action action) {
  switch (action) {
    case Action::kMeet:
      return "checking";
    case Action::kStep:
      return "optimizer step";
    case Action::kLoadState:
      return "loading optimizer state";
    case Action::kReadState:
      return "reading optimizer state";
    case Action::kReadReport:
      return "reading last_step";
  }
  return "an unknown operation";
}

std::vector<Phase> PhasesOf(const Proposal& proposal, const RouteSpec& spec) {
  if (!proposal.clips) return {{.work = Phase::kUpdate, .inputs = true}};
  // Where no sum is kept, the one rank lends its gradients a second time.
  return {{.work = Phase::kPrepare, .inputs = true},
          {.work = Phase::kUpdate, .inputs = !spec.keeps_sum}};
}

std::vector<uint8_t> TensorsWithPlane(const RouteSpec& spec, int plane) {
  std::vector<uint8_t> flags(spec.tensors.size());
  for (int t = 0; t < std::ssize(flags); ++t) flags[t] = spec.HasPlane(t, plane) ? 1 : 0;
  return flags;
}

}  // namespace gradweld
