#pragma once

// What a rank and a lane say to each other about one of an optimizer's operations:
//
//   rank -> lane   Proposal
//   lane -> rank   Verdict, once every rank has proposed. A refusal ends the operation.
//   both ways      tensor bytes, chunk by chunk, for each Phase
//
// Between the phases of a clipped step, each lane sends every rank its ExactSum of squares and
// gets the total back from its source rank. That is left out when only one lane is involved.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/core/archive.h"
#include "common/core/optimizer.h"
#include "common/core/route.h"

namespace gradweld {

enum class Action : uint8_t {
  kMeet,  // Does nothing but find out whether every rank proposes it. It has no Route.
  kStep,
  kLoadState,
  // Any rank may ask for these alone.
  kReadState,
  kReadReport,
};

constexpr bool IsCollective(Action action) { return action <= Action::kLoadState; }
const char* NameOf(Action action);

// Things that mean something only inside the proposer's process. A lane takes them from a Link
// that lends memory, and from no other.
struct LocalHandles {
  uint64_t cuda_stream = 0;
  uint64_t loss_scale = 0;  // The address of a float on the device, or 0.
  uint64_t found_inf = 0;   // Likewise.
};

// A few bytes of one weight, by which ranks whose weights differ are noticed.
struct WeightSample {
  int32_t tensor = 0;
  std::array<std::byte, 12> bytes{};
};

struct Proposal {
  Action action = Action::kMeet;
  std::string name;  // Optional. It must be the same on every rank.
  RouteId route = 0;
  LocalHandles local;

  // kStep. The last three may differ between ranks.
  bool clips = false;
  double max_grad_norm = 0;
  std::vector<GroupOptions> groups;
  std::vector<int32_t> group_of;  // For each tensor; -1 if it is no longer optimized.
  std::vector<WeightSample> samples;
  float loss_scale = 1;
  bool found_inf = false;
  std::vector<uint8_t> present;  // For each tensor: whether this rank has an input for it.

  std::vector<int64_t> steps;  // kLoadState: each tensor's step count.

  bool Valid() const { return action <= Action::kReadReport; }
  void Fields(auto& archive) {
    archive(action, name, route, local, clips, max_grad_norm, groups, group_of, samples, loss_scale,
            found_inf, present, steps);
  }
};

struct Verdict {
  int32_t code = 0;  // An absl::StatusCode.
  std::string refusal;

  int32_t source = 0;           // The rank whose values the lane reads.
  int64_t chunk_elements = 0;   // The limit for Chunks.
  std::vector<uint8_t> active;  // For each tensor: whether it takes part.

  std::vector<int64_t> steps;  // kReadState: the step count of each slice of the shard.
  StepReport report{};         // kReadReport.

  void Fields(auto& archive) {
    archive(code, refusal, source, chunk_elements, active, steps, report);
  }
};

// One trip of a step through a shard, and what crosses the Links for each chunk of it. A rank's
// gradients and weights go up in one transfer, gradients first.
struct Phase {
  enum Work : uint8_t { kPrepare, kUpdate };

  Work work;
  bool inputs;  // Every rank sends the gradients that it has.

  // If so, the source rank sends its weights, and every rank gets the new ones.
  bool updates() const { return work == kUpdate; }
};

std::vector<Phase> PhasesOf(const Proposal& proposal, const RouteSpec& spec);

// Which tensors' state has `plane`: the `active` flags for reading and loading it.
std::vector<uint8_t> TensorsWithPlane(const RouteSpec& spec, int plane);

}  // namespace gradweld
