#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/core/text.h"
#include "common/rpc/connection.h"
#include "common/transport/address.h"
#include "node/program/commands.h"
#include "node/program/table.h"

namespace gradweld {
namespace {

absl::StatusOr<v1::StreamsRequest> RequestOf(const StreamsFlags& flags) {
  v1::StreamsRequest request;
  if (!flags.pin.empty()) {
    const std::pair<std::string, std::string> sides =
        absl::StrSplit(flags.pin, absl::MaxSplits('=', 1));
    int stream = 0;
    if (!absl::SimpleAtoi(sides.second, &stream)) {
      return Invalid("--pin: '", Printable(flags.pin), "' is not OPERATION=STREAM, such as 1/0=3");
    }
    request.mutable_pin()->set_operation(std::string(absl::StripAsciiWhitespace(sides.first)));
    request.mutable_pin()->set_stream(stream);
  }
  if (!flags.unassign.empty()) request.set_unassign(flags.unassign);
  if (!flags.find.empty()) request.set_find(flags.find);
  request.set_clear_assignments(flags.clear);
  request.set_rebalance(flags.rebalance);
  request.set_tolerance(flags.tolerance);
  return request;
}

void AddRows(const std::string& name, const v1::StreamStats& stats, std::vector<Row>& rows) {
  for (const v1::PoolStats& pool : stats.pools()) {
    rows.push_back({name, pool.memory(), FormatBytes(pool.size_bytes()),
                    FormatBytes(pool.allocated_bytes()), FormatBytes(pool.free_bytes()),
                    FormatBytes(pool.peak_bytes()), absl::StrCat(pool.allocated_blocks()),
                    absl::StrCat(pool.free_blocks()), absl::StrFormat("%.2f", pool.fragmentation()),
                    absl::StrFormat("%.1f%%", 100 * pool.pressure()),
                    absl::StrCat(stats.operations()), absl::StrCat(stats.runs())});
  }
}

void Print(const v1::WorkerStatus& worker, const StreamsFlags& flags) {
  const v1::StreamsReport& report = worker.streams();
  std::cout << Printable(absl::StrFormat(
                   "worker %d at %s: %s within %g%%; policy %s; least loaded %d, most free %d",
                   worker.id(), worker.info().address(),
                   report.balanced() ? "balanced" : "not balanced", 100 * flags.tolerance,
                   report.policy(), report.least_loaded(), report.most_free()))
            << '\n';
  if (flags.rebalance) std::cout << "assignments moved: " << report.moved() << '\n';
  std::vector<Row> pools = {{"STREAM", "MEMORY", "SIZE", "ALLOCATED", "FREE", "PEAK", "BLOCKS",
                             "FREE BLOCKS", "FRAGMENTATION", "PRESSURE", "OPERATIONS", "RUNS"}};
  for (int id = 0; id < report.streams_size(); ++id) {
    AddRows(absl::StrCat(id), report.streams(id), pools);
  }
  AddRows("total", report.total(), pools);
  PrintTable(pools, "no streams");
  std::vector<Row> assignments = {{"OPERATION", "STREAM", "ALLOCATED", "PINNED"}};
  for (const v1::StreamAssignment& each : report.assignments()) {
    assignments.push_back({each.operation(), absl::StrCat(each.stream()), FormatBytes(each.bytes()),
                           each.pinned() ? "yes" : "no"});
  }
  PrintTable(assignments, flags.find.empty() ? "no assignments" : "it is unassigned");
}

}  // namespace

absl::Status RunStreams(const CommonFlags& common, const StreamsFlags& flags) {
  GW_ASSIGN(const v1::StreamsRequest request, RequestOf(flags));
  GW_ASSIGN(const Address address, Address::Parse(flags.coordinator));
  CoordinatorTarget target{.address = address.ToString(), .patience = absl::ZeroDuration()};
  GW_ASSIGN(target.token, FindToken(common.token_file, IfMissing::kFail));
  GW_ASSIGN(const v1::ClusterStatus cluster, FetchStatus(target));

  // An operation is on one worker, so the others do not know its name.
  v1::ClusterStatus reports;
  absl::Status unknown;
  std::vector<uint64_t> ids;
  for (const v1::WorkerStatus& worker : cluster.workers()) {
    ids.push_back(worker.id());
    if (flags.worker != 0 && worker.id() != flags.worker) continue;
    target.address = worker.info().address();
    target.name = worker.info().name();
    const absl::StatusOr<v1::StreamsReport> report = FetchStreams(target, request);
    if (absl::IsNotFound(report.status())) {
      unknown = report.status();
      continue;
    }
    GW_TRY(report.status());
    *(*reports.add_workers() = worker).mutable_streams() = *report;
  }
  if (reports.workers().empty()) GW_TRY(unknown);
  if (reports.workers().empty() && flags.worker != 0) {
    return Invalid("there is no worker ", flags.worker, ": the workers are ",
                   ids.empty() ? "none" : absl::StrJoin(ids, ", "));
  }
  if (flags.json) {
    std::cout << ToJson(reports);
    return absl::OkStatus();
  }
  if (ids.empty()) std::cout << "no workers\n";
  for (const char* gap = ""; const v1::WorkerStatus& worker : reports.workers()) {
    std::cout << std::exchange(gap, "\n");
    Print(worker, flags);
  }
  return absl::OkStatus();
}

}  // namespace gradweld
