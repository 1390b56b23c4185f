#include "common/collective/collective_route.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace gradweld {
namespace {

// Less than this is not worth sharing between two workers, or between two threads of one.
constexpr int64_t kLeastBytesPerWorker = 16 << 10;
constexpr int64_t kLeastBytesPerLane = 64 << 10;
// A daemon's threads never spin, so each must be woken.
constexpr int64_t kLeastBytesPerDaemonLane = 512 << 10;
constexpr int kEveryone = -1;

// Bytes of one type that go from a source, or the reduction of all, to a sink, or to all.
struct Flow {
  int source = kEveryone;
  int sink = kEveryone;
  int64_t from = 0;  // In a source's inputs.
  int64_t to = 0;    // In a sink's outputs.
  int64_t bytes = 0;
  DType type = DType::kUInt8;

  // One of `pieces` nearly equal pieces, cut at cache lines.
  Flow Piece(int64_t piece, int64_t pieces) const {
    const int64_t each = RoundUp((bytes + pieces - 1) / pieces, kCacheLine);
    const int64_t begin = std::min(bytes, piece * each);
    return {source, sink, from + begin, to + begin, std::min(each, bytes - begin), type};
  }
};

// Reads a collective's row of the table.
template <class Visit>
void ForEachFlow(const Pattern& pattern, int ranks, Visit visit) {
  const CollectiveRow& row = RowOf(pattern.collective);
  const auto rank_at = [&](Side side, int index) {
    if (side == Side::kAll) return kEveryone;
    if (side == Side::kEach) return index;
    return side == Side::kRoot ? pattern.root : pattern.peer;
  };
  const int sources = row.sources == Side::kEach ? ranks : 1;
  const int sinks = row.sinks == Side::kEach ? ranks : 1;
  std::vector<int64_t> from(sinks);
  std::vector<int64_t> to(sinks);
  for (int s = 0; s < sources; ++s) {
    for (int d = 1; d < sinks; ++d) from[d] = from[d - 1] + pattern.PartBytes(s, d - 1, ranks);
    // Each source starts with another sink, so that no sink has them all at once.
    for (int turn = 0; turn < sinks; ++turn) {
      const int d = (s + turn + 1) % sinks;
      int64_t done = 0;
      for (const Pattern::Run& run : pattern.runs) {
        const int64_t bytes = pattern.splits.empty() ? run.bytes : pattern.PartBytes(s, d, ranks);
        visit(Flow{rank_at(row.sources, s), rank_at(row.sinks, d), from[d] + done, to[d] + done,
                   bytes, run.type});
        done += bytes;
      }
      to[d] += done;
    }
  }
}

// Turns flows into Legs: chooses their workers, and their ways between hosts.
class LegPlanner {
 public:
  LegPlanner(const Topology& topology, CollectiveRoute& route)
      : topology_(topology),
        route_(route),
        hosts_(std::ranges::max(topology.host_of_rank) + 1),
        own_worker_(topology.ranks(), -1),
        all_workers_(topology.workers.size()) {
    std::iota(all_workers_.begin(), all_workers_.end(), 0);
    for (int r = 0; r < topology.ranks(); ++r) hosts_[topology.host_of_rank[r]].ranks.push_back(r);
    for (const int w : all_workers_) {
      const Topology::Worker& worker = topology.workers[w];
      if (worker.host >= 0) hosts_[worker.host].workers.push_back(w);
      if (worker.rank >= 0) own_worker_[worker.rank] = w;
    }
  }

  void Add(int index) {
    const RouteItem& item = route_.items[index];
    ForEachFlow(item.pattern, topology_.ranks(), [&](const Flow& whole) {
      const Flow flow = whole.Piece(item.slice, item.slices);
      const std::span<const int> workers = WorkersFor(item.pattern, flow);
      const auto pieces =
          std::clamp<int64_t>(flow.bytes / kLeastBytesPerWorker, 1, std::ssize(workers));
      for (int64_t i = 0; i < pieces; ++i) {
        const Flow piece = flow.Piece(i, pieces);
        if (piece.bytes > 0) AddLegs(index, piece, workers[turn_++ % workers.size()]);
      }
    });
  }

 private:
  struct Host {
    std::vector<int> ranks;
    std::vector<int> workers;
  };

  std::span<const int> Near(int rank) const {
    if (own_worker_[rank] >= 0) return {&own_worker_[rank], 1};
    const std::vector<int>& local = hosts_[topology_.host_of_rank[rank]].workers;
    return local.empty() ? all_workers_ : local;
  }

  // A worker in a rank's process borrows that rank's bytes, which saves a copy. So a flow stays
  // with its one source or sink, unless that would leave one rank with all of the work.
  std::span<const int> WorkersFor(const Pattern& pattern, const Flow& flow) {
    const int single = flow.source != kEveryone ? flow.source : flow.sink;
    if (single == kEveryone) return all_workers_;
    const CollectiveRow& row = RowOf(pattern.collective);
    if (!row.in_place() || row.pairwise() || topology_.ranks() <= 2) return Near(single);
    others_ = all_workers_;
    if (others_.size() > 1) std::erase(others_, own_worker_[single]);
    return others_;
  }

  void AddLegs(int item, const Flow& flow, int worker) {
    const Pattern& pattern = route_.items[item].pattern;
    Leg leg{.item = item, .worker = worker, .count = flow.bytes};
    int source = flow.source;
    if (source == kEveryone && topology_.ranks() == 1 && pattern.scale == 1) source = 0;
    if (source == kEveryone) {
      leg.arithmetic = Arithmetic{flow.type, pattern.reduction, pattern.scale, topology_.ranks()};
      leg.width = SizeOf(flow.type);
      leg.count /= leg.width;
      for (const Host& host : hosts_) AddTerms(leg, host, flow.from);
    } else {
      leg.sources.push_back({source, End::kInput, true, flow.from});
      const bool to_itself = flow.sink == kEveryone || flow.sink == source;
      if (to_itself && !RowOf(pattern.collective).in_place()) {
        leg.kept = End{source, End::kOutput, false, flow.to};
      }
    }
    if (flow.sink == kEveryone) {
      for (const Host& host : hosts_) AddSinks(leg, host, source, flow.to);
    } else if (flow.sink != source) {
      leg.sinks.push_back({flow.sink, End::kOutput, false, flow.to});
    }
    if (leg.kept || !leg.sinks.empty()) route_.legs.push_back(std::move(leg));
  }

  // Whether one of the host's `ranks` should stand for the others towards the Leg's worker.
  bool Delegates(const Host& host, const Leg& leg, const Leg::Ends& ranks) const {
    return ranks.size() > 1 && !host.workers.empty() &&
           topology_.workers[leg.worker].host != &host - hosts_.data();
  }

  Leg& AddLocalLeg(const Leg& leg, Stage stage, int delegate) {
    route_.staged = true;
    const std::span<const int> near = Near(delegate);
    return route_.legs.emplace_back(
        Leg{leg.item, near[leg.worker % near.size()], stage, leg.count, leg.width});
  }

  void AddTerms(Leg& leg, const Host& host, int64_t offset) {
    Leg::Ends terms;
    for (const int rank : host.ranks) terms.push_back({rank, End::kInput, terms.empty(), offset});
    if (Delegates(host, leg, terms)) {
      const int delegate = terms[leg.worker % terms.size()].rank;
      int64_t& scratch = route_.ranks[delegate].scratch_bytes;
      const End sum{delegate, End::kScratch, true, scratch};
      scratch += RoundUp(leg.count * leg.Width(sum), kCacheLine);
      Leg& local = AddLocalLeg(leg, kHostSum, delegate);
      local.arithmetic = leg.arithmetic;
      local.arithmetic->partial = true;
      local.sinks = {sum};
      local.sources = std::exchange(terms, {sum});
    }
    leg.sources.insert(leg.sources.end(), terms.begin(), terms.end());
  }

  void AddSinks(Leg& leg, const Host& host, int source, int64_t offset) {
    Leg::Ends sinks;
    for (const int rank : host.ranks) {
      if (rank != source) sinks.push_back({rank, End::kOutput, false, offset});
    }
    if (Delegates(host, leg, sinks)) {
      auto* const chosen = sinks.begin() + leg.worker % std::ssize(sinks);
      const End delegate = *chosen;
      sinks.erase(chosen);
      Leg& local = AddLocalLeg(leg, kFanOut, delegate.rank);
      local.sources = {delegate};
      local.sinks = std::exchange(sinks, {delegate});
    }
    leg.sinks.insert(leg.sinks.end(), sinks.begin(), sinks.end());
  }

  const Topology& topology_;
  CollectiveRoute& route_;
  std::vector<Host> hosts_;
  std::vector<int> own_worker_;  // For each rank.
  std::vector<int> all_workers_;
  std::vector<int> others_;
  size_t turn_ = 0;
};

// Fills one lane's steps for one stage, putting each Hop into the first that has room for it.
class StepFiller {
 public:
  StepFiller(CollectiveRoute& route, int lane, Stage stage, int64_t chunk_bytes)
      : route_(route), plan_(route.lanes[lane]), stage_(stage), chunk_bytes_(chunk_bytes) {}

  int64_t load() const { return load_; }

  void Add(const Hop& hop) {
    const Leg& leg = route_.legs[hop.leg];
    if (up_.empty()) {
      plan_.roles.resize(route_.ranks.size());
      up_.assign(route_.ranks.size(), {plan_.steps.size(), 0});
      down_ = up_;
    }
    const auto size_at = [&](const End& end) {
      return RoundUp(hop.count * leg.Width(end), kCacheLine);
    };
    size_t step = 0;
    const auto fit = [&](const Level& level, const End& end) {
      step = std::max(step, level.step + (level.bytes + size_at(end) > chunk_bytes_ ? 1 : 0));
    };
    for (const End& end : leg.sources) fit(up_[end.rank], end);
    for (const End& end : leg.sinks) fit(down_[end.rank], end);

    // Returns whether this begins a transfer.
    const auto fill = [&](Level& level, const End& end) {
      if (level.step < step) level = {step, 0};
      return std::exchange(level.bytes, level.bytes + size_at(end)) == 0;
    };
    for (const End& end : leg.sources) {
      fill(up_[end.rank], end);
      plan_.roles[end.rank].reads = true;
      if (leg.sinks.empty()) continue;
      plan_.roles[end.rank].sends = true;
      if (plan_.announcer < 0 || end.rank < plan_.announcer) plan_.announcer = end.rank;
    }
    for (const End& end : leg.sinks) {
      if (fill(down_[end.rank], end)) ++route_.ranks[end.rank].receipts[stage_];
      plan_.roles[end.rank].receives = true;
    }
    if (step == plan_.steps.size()) plan_.steps.push_back({stage_});
    plan_.steps[step].hops.push_back(hop);
    load_ += hop.count * leg.width;
  }

 private:
  // How full a rank's last transfer in one direction is.
  struct Level {
    size_t step;
    int64_t bytes;
  };

  CollectiveRoute& route_;
  CollectiveRoute::LanePlan& plan_;
  Stage stage_;
  int64_t chunk_bytes_;
  std::vector<Level> up_;
  std::vector<Level> down_;
  int64_t load_ = 0;
};

// Cuts the Legs into Hops, and shares each worker's among as many of its lanes as is worthwhile.
void DealLegs(const Topology& topology, Stage stage, CollectiveRoute& route) {
  std::vector<int64_t> bytes(topology.workers.size());
  for (const Leg& leg : route.legs) {
    if (leg.stage == stage) bytes[leg.worker] += leg.count * leg.width;
  }
  std::vector<std::vector<StepFiller>> fillers(bytes.size());
  for (size_t w = 0; w < bytes.size(); ++w) {
    const Topology::Worker& worker = topology.workers[w];
    const int64_t least = worker.rank >= 0 ? kLeastBytesPerLane : kLeastBytesPerDaemonLane;
    const auto lanes = std::clamp<int64_t>(bytes[w] / least, 1, worker.lanes);
    for (int i = 0; bytes[w] > 0 && i < lanes; ++i) {
      fillers[w].emplace_back(route, worker.first_lane + i, stage, topology.chunk_bytes);
    }
  }
  for (int index = 0; index < std::ssize(route.legs); ++index) {
    const Leg& leg = route.legs[index];
    if (leg.stage != stage) continue;
    int64_t width = leg.sinks.empty() ? leg.width : leg.Width(leg.sinks[0]);
    for (const End& end : leg.sources) width = std::max(width, leg.Width(end));
    const int64_t most = topology.chunk_bytes / width;
    for (int64_t begin = 0; begin < leg.count; begin += most) {
      std::ranges::min_element(fillers[leg.worker], {}, &StepFiller::load)
          ->Add({index, begin, std::min(most, leg.count - begin)});
    }
  }
}

}  // namespace

absl::StatusOr<CollectiveRoute> CollectiveRoute::Build(std::vector<RouteItem> items,
                                                       const Topology& topology) {
  int64_t bytes = 0;
  for (const RouteItem& item : items) {
    const bool valid = item.pattern.Valid(topology.ranks()) && item.slice >= 0 &&
                       item.slice < item.slices && item.slices <= kMaxOperationBytes;
    if (valid) bytes += item.pattern.Bytes(topology.ranks()) / item.slices;
    if (!valid || bytes > topology.slice_bytes()) {
      return absl::DataLossError("it named a route that does not fit the job");
    }
  }
  CollectiveRoute route{.items = std::move(items)};
  route.lanes.resize(topology.lanes());
  route.ranks.resize(topology.ranks());
  LegPlanner planner(topology, route);
  for (int item = 0; item < std::ssize(route.items); ++item) planner.Add(item);
  for (const Stage stage : {kHostSum, kExchange, kFanOut}) DealLegs(topology, stage, route);
  return route;
}

int64_t CollectiveRoute::Footprint() const {
  size_t bytes = sizeof *this + items.size() * 2 * sizeof(RouteItem) +
                 lanes.size() * sizeof(LanePlan) + ranks.size() * sizeof(RankPlan);
  for (const Leg& leg : legs) {
    bytes += sizeof leg + (leg.sources.size() + leg.sinks.size()) * sizeof(End);
  }
  for (const LanePlan& lane : lanes) {
    bytes += lane.roles.size() * sizeof(Role);
    for (const RouteStep& step : lane.steps) bytes += sizeof step + step.hops.size() * sizeof(Hop);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace gradweld
