#include "worker/streams/report.h"

namespace gradweld {
namespace {

using Labels = std::map<std::string, std::string>;

v1::PoolStats ToProto(const Arena& arena, const PoolStats& stats) {
  v1::PoolStats proto;
  proto.set_memory(arena.name());
  proto.set_size_bytes(stats.size);
  proto.set_allocated_bytes(stats.allocated_bytes);
  proto.set_free_bytes(stats.free_bytes());
  proto.set_cached_bytes(stats.cached_bytes);
  proto.set_allocated_blocks(stats.allocated_blocks);
  proto.set_free_blocks(stats.free_blocks);
  proto.set_peak_bytes(stats.peak_bytes);
  proto.set_fragmentation(stats.fragmentation());
  proto.set_pressure(stats.pressure());
  proto.set_system_allocations(stats.system_allocations);
  return proto;
}

void Add(v1::StreamsReport& report, const Assignments::Entry& entry) {
  v1::StreamAssignment& assignment = *report.add_assignments();
  assignment.set_operation(entry.name);
  assignment.set_stream(entry.stream);
  assignment.set_bytes(entry.bytes);
  assignment.set_pinned(entry.pinned);
}

v1::StreamsReport Survey(const Assignments& table) {
  v1::StreamsReport report;
  v1::StreamStats& total = *report.mutable_total();
  for (int id = 0; id < table.memory().pools(); ++id) {
    report.add_streams()->set_runs(table.runs(id));
    total.set_runs(total.runs() + report.streams(id).runs());
  }
  for (Arena* arena : {&table.memory(), &table.pinned()}) {
    const PoolStats all = arena->Total();
    if (arena == &table.pinned() && all.system_allocations == 0) continue;
    *total.add_pools() = ToProto(*arena, all);
    for (int id = 0; const PoolStats& pool : arena->Stats()) {
      *report.mutable_streams(id++)->add_pools() = ToProto(*arena, pool);
    }
  }
  for (const Assignments::Entry& entry : table.List()) {
    Add(report, entry);
    for (v1::StreamStats* stats : {&total, report.mutable_streams(entry.stream)}) {
      stats->set_operations(stats->operations() + 1);
    }
  }
  return report;
}

void AddMetrics(const std::string& prefix, const v1::StreamStats& stats, const Labels& labels,
                std::vector<Metric>& metrics) {
  metrics.push_back(
      {prefix + "operations", "Operations that are assigned.", stats.operations(), labels});
  metrics.push_back({prefix + "runs_total", "Times that one has run.", stats.runs(), labels});
  for (const v1::PoolStats& pool : stats.pools()) {
    Labels more = labels;
    more["memory"] = pool.memory();
    const auto add = [&](const char* name, const char* help, auto value) {
      metrics.push_back({prefix + name, help, value, more});
    };
    add("size_bytes", "A pool's size, or the budget of all.", pool.size_bytes());
    add("allocated_bytes", "Memory in use.", pool.allocated_bytes());
    add("free_bytes", "What can be handed out within the size.", pool.free_bytes());
    add("cached_bytes", "Memory in free blocks.", pool.cached_bytes());
    add("allocated_blocks", "Blocks in use.", pool.allocated_blocks());
    add("free_blocks", "Blocks kept for reuse.", pool.free_blocks());
    add("peak_bytes", "The most memory that has been in use.", pool.peak_bytes());
    add("fragmentation_ratio", "Cached memory outside the largest free block, over all cached.",
        pool.fragmentation());
    add("pressure_ratio", "Memory in use, over the size.", pool.pressure());
    add("system_allocations_total", "Segments taken from the system.", pool.system_allocations());
  }
}

}  // namespace

absl::StatusOr<v1::StreamsReport> ManageStreams(Assignments& table,
                                                const v1::StreamsRequest& request) {
  const double tolerance = request.has_tolerance() ? request.tolerance() : Assignments::kTolerance;
  if (!(tolerance >= 0)) return Invalid("the tolerance must be 0 or more, not ", tolerance);
  if (request.has_find()) GW_TRY(table.Find(request.find()).status());
  if (request.has_pin()) GW_TRY(table.Pin(request.pin().operation(), request.pin().stream()));
  if (request.has_unassign()) GW_TRY(table.Unassign(request.unassign()));
  if (request.clear_assignments()) table.Clear();
  const int moved = request.rebalance() ? table.Balance() : 0;

  v1::StreamsReport report = Survey(table);
  report.set_moved(moved);
  report.set_policy(NameOf(table.policy()));
  report.set_least_loaded(table.LeastLoaded());
  report.set_most_free(table.MostFree());
  report.set_balanced(table.IsBalanced(tolerance));
  if (request.has_find()) {
    report.clear_assignments();
    GW_ASSIGN(const auto entry, table.Find(request.find()));
    if (entry) Add(report, *entry);
  }
  return report;
}

std::vector<Metric> StreamMetrics(Assignments& table) {
  const v1::StreamsReport report = Survey(table);
  std::vector<Metric> metrics;
  for (int id = 0; id < report.streams_size(); ++id) {
    AddMetrics("gradweld_stream_", report.streams(id), {{"stream", std::to_string(id)}}, metrics);
  }
  AddMetrics("gradweld_streams_", report.total(), {}, metrics);
  return metrics;
}

}  // namespace gradweld
