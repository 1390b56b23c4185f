#pragma once

// What a rank and a lane say to each other about one of an optimizer's operations:
//
//   rank -> lane   Proposal
//   lane -> rank   Verdict, once every rank has proposed. A refusal ends the operation.
//   both ways      tensor bytes, chunk by chunk, for each Phase
//   rank -> lane   After a step among several ranks: a checksum of each slice's earlier weights
//   lane -> rank   Epilogue: after a step, from lane 0 and from every lane that got checksums
//
// Between the phases of a clipped step, each lane sends every rank its ExactSum of squares and
// gets the total back from its source rank. That is left out when only one lane is involved.
//
// A norm that spans several jobs takes two operations. After kMeasure each lane sends its squares,
// and before the step that follows it gets the total over all jobs.
//
// Gradients may also be shipped ahead of their step. Each rank offers those that it has ready, and
// the lanes take a tensor once every rank offers it or has no more to come. The step then has no
// inputs, and lane 0 sends a Ruling before the first weights.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "common/core/archive.h"
#include "common/core/optimizer.h"
#include "common/core/route.h"

namespace gradweld {

enum class Action : uint8_t {
  kMeet,  // Finds out whether every rank proposes it, and passes notes. It has no Route.
  kMeasure,
  kShip,
  kStep,
  kLoadState,
  // Any rank may ask for these alone.
  kReadSteps,
  kReadState,
  kReadReport,
};

constexpr bool IsCollective(Action action) { return action <= Action::kLoadState; }
constexpr bool ReadsGradients(Action action) {
  return action == Action::kMeasure || action == Action::kShip || action == Action::kStep;
}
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
  std::string name;  // What a meeting is part of. It must be the same on every rank.
  RouteId route = 0;
  LocalHandles local;
  // For each tensor: whether this rank has a gradient for it, or reads or loads its state.
  std::vector<uint8_t> present;

  std::string note;  // kMeet.

  // kShip, and a step of shipped gradients. For each tensor: how many shipments its sum holds, with
  // 2 for any more.
  std::vector<uint8_t> passes;
  bool waits = false;  // kShip: the rank will make no more gradients until all are shipped.

  // A step of shipped gradients.
  bool shipped = false;
  bool remeasure = false;     // The squares that were taken on arrival are not those of the sums.
  bool scaled = false;        // The sums carry loss_scale, and may have overflowed.
  std::vector<int32_t> turn;  // For each tensor. Those with the lowest are updated first.

  // kStep. The last three may differ between ranks.
  bool idle = false;  // The rank only takes the new weights. Its own, and its options, may differ.
  bool clips = false;
  bool measured = false;  // The squares are given.
  double max_grad_norm = 0;
  std::vector<GroupOptions> groups;
  std::vector<int32_t> group_of;  // For each tensor; -1 if it is no longer optimized.
  std::vector<WeightSample> samples;
  bool edited = false;  // The rank has seen its weights change since the last step.
  float loss_scale = 1;
  bool found_inf = false;

  // kLoadState.
  std::vector<int64_t> steps;  // Each tensor's step count.
  uint64_t checksum = 0;       // Of the state.

  // A shipment that its rank does not wait for. If the others do not join it soon it is refused as
  // Cancelled, and its gradients go with a later one.
  bool IsOptional() const { return action == Action::kShip && !waits; }
  std::string Title() const;
  bool Valid() const { return action <= Action::kReadReport; }
  void Fields(auto& archive) {
    archive(action, name, route, local, present, note, passes, waits, shipped, remeasure, scaled,
            turn, idle, clips, measured, max_grad_norm, groups, group_of, samples, edited,
            loss_scale, found_inf, steps, checksum);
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
  void Fields(auto& archive) { archive(work, inputs); }
};

// Which chunks of the weights the ranks take checksums of.
struct Audit {
  uint32_t period = 0;  // One in this many, or none.
  uint32_t turn = 0;

  bool Covers(uint32_t chunk) const { return period != 0 && (chunk + turn) % period == 0; }
};

struct Verdict {
  int32_t code = 0;  // An absl::StatusCode.
  std::string refusal;

  int32_t source = 0;           // The rank whose values the lane reads.
  int64_t chunk_elements = 0;   // The limit for Chunks.
  std::vector<uint8_t> active;  // For each tensor: whether it takes part.
  std::vector<int32_t> turn;    // As in Proposal. Empty for the order of the Route.
  bool settled = false;         // kShip: every rank waits, and none had anything left.
  std::vector<Phase> phases;
  bool clips = false;
  Audit audit;

  std::vector<std::string> notes;  // kMeet: each rank's.
  std::vector<int64_t> steps;      // kReadSteps: the step count of each slice of the shard.
  StepReport report{};             // kReadReport,
  uint64_t skips = 0;              // which also says how many steps have been skipped.

  void Fields(auto& archive) {
    archive(code, refusal, source, chunk_elements, active, turn, settled, phases, clips, audit,
            notes, steps, report, skips);
  }
};

struct Ruling {
  StepReport report{};
  uint64_t skips = 0;
};

struct Epilogue {
  uint64_t skips = 0;  // So far. A GPU's count lacks the steps that are still queued.
  std::string drift;   // Where the ranks' weights differed, if they did.

  void Fields(auto& archive) { archive(skips, drift); }
};

std::vector<Phase> PhasesOf(const Proposal& proposal, const RouteSpec& spec);

// Those of the `chosen` tensors whose state has `plane`.
std::vector<uint8_t> TensorsWithPlane(const RouteSpec& spec, std::vector<uint8_t> chosen,
                                      int plane);

}  // namespace gradweld
