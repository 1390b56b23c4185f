#pragma once

// The plan by which the bytes of some collectives go from ranks, through lanes, to ranks.

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/collective/collective.h"
#include "common/collective/topology.h"

namespace gradweld {

// An operation, or one of the equal slices of a long one.
struct RouteItem {
  Pattern pattern;
  int64_t slice = 0;
  int64_t slices = 1;

  void Fields(auto& archive) { archive(pattern, slice, slices); }
};

// Ranks that share a host send one sum over the network, and receive one copy. A rank sends in a
// stage only when it has received everything of the stages before.
enum Stage : uint8_t { kHostSum, kExchange, kFanOut };
inline constexpr int kStages = 3;

// A place in a rank's memory. Scratch belongs to the whole Route, and holds a host's sums.
struct End {
  enum Space : uint8_t { kInput, kOutput, kScratch };

  int32_t rank = 0;
  Space space = kInput;
  bool opens_host = false;  // This source is the first of its host.
  int64_t offset = 0;
};

// Elements that one worker takes from the sources, reduces if there is arithmetic, and gives to
// every sink.
struct Leg {
  using Ends = absl::InlinedVector<End, 2>;

  // The bytes of one element at that end.
  int64_t Width(const End& end) const {
    return end.space == End::kScratch ? SizeOf(arithmetic->wide()) : width;
  }

  int32_t item = 0;
  int32_t worker = 0;
  Stage stage = kExchange;
  int64_t count = 0;
  int64_t width = 1;
  std::optional<Arithmetic> arithmetic;
  Ends sources;
  Ends sinks;
  // Where the one source wants a copy in its own outputs. It makes that itself, so a Leg without
  // sinks never reaches the lane.
  std::optional<End> kept;
};

struct Hop {
  int32_t leg = 0;
  int64_t begin = 0;  // In elements of the Leg.
  int64_t count = 0;
};

// What a lane does in one go. Each rank sends its pieces as one transfer and receives them as one,
// and neither is longer than a chunk.
struct RouteStep {
  Stage stage = kExchange;
  std::vector<Hop> hops;
};

struct CollectiveRoute {
  // What one rank does on one lane.
  struct Role {
    bool reads = false;  // It is a source, if only of its own copy.
    bool sends = false;
    bool receives = false;
  };
  struct LanePlan {
    std::vector<RouteStep> steps;
    std::vector<Role> roles;  // For each rank. Empty if there are no steps.
    int announcer = -1;       // The first rank that sends, if any does.
  };
  struct RankPlan {
    int64_t scratch_bytes = 0;
    std::array<int, kStages> receipts{};  // How many transfers it receives in each stage.
  };

  // Fails if the items make no sense for the Topology.
  static absl::StatusOr<CollectiveRoute> Build(std::vector<RouteItem> items,
                                               const Topology& topology);

  // About how much memory it takes.
  int64_t Footprint() const;

  std::vector<RouteItem> items;
  std::vector<Leg> legs;
  std::vector<LanePlan> lanes;
  std::vector<RankPlan> ranks;
  bool staged = false;  // It has more than the one stage.
};

}  // namespace gradweld
