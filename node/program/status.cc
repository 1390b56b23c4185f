#include <iostream>
#include <vector>

#include "absl/time/clock.h"
#include "common/core/text.h"
#include "common/device/device.h"
#include "common/rpc/connection.h"
#include "common/transport/address.h"
#include "node/program/commands.h"
#include "node/program/table.h"

namespace gradweld {
namespace {

void Print(const std::string& address, const v1::ClusterStatus& status) {
  std::cout << "coordinator " << address << ", metrics on http://"
            << Printable(status.metrics_address()) << "/metrics\n";
  std::vector<Row> workers = {{"WORKER", "ADDRESS", "HOST", "PID", "DEVICE", "STREAMS", "JOBS",
                               "STATE", "MEMORY", "METRICS"}};
  for (const v1::WorkerStatus& worker : status.workers()) {
    const v1::WorkerInfo& info = worker.info();
    const DeviceId device{static_cast<DeviceId::Kind>(info.device_kind()), info.device_index()};
    workers.push_back({absl::StrCat(worker.id()), info.address(), info.host(),
                       absl::StrCat(info.pid()), device.ToString(), absl::StrCat(info.streams()),
                       absl::StrCat(worker.stats().jobs()),
                       FormatBytes(worker.stats().state_bytes()), FormatBytes(info.memory_bytes()),
                       info.metrics_address()});
  }
  PrintTable(workers, "no workers");
  for (const v1::WorkerStatus& worker : status.workers()) {
    if (worker.stats().fault().empty()) continue;
    std::cout << "worker " << worker.id() << " is unhealthy: " << Printable(worker.stats().fault())
              << '\n';
  }
  std::vector<Row> jobs = {
      {"JOB", "NAME", "STATUS", "RANKS", "WORKERS", "PARAMETERS", "STATE", "STEPS", "SKIPPED"}};
  for (const v1::JobStatus& job : status.jobs()) {
    jobs.push_back({absl::StrCat(job.id()), job.name(), job.state(),
                    absl::StrCat(job.ranks(), "/", job.world_size()), absl::StrCat(job.workers()),
                    absl::StrCat(job.parameters()), FormatBytes(job.state_bytes()),
                    absl::StrCat(job.steps()), absl::StrCat(job.skipped_steps())});
  }
  PrintTable(jobs, "no jobs");
}

absl::StatusOr<v1::ClusterStatus> Fetch(const CommonFlags& common, const Address& address,
                                        int workers) {
  CoordinatorTarget target{.address = address.ToString(), .patience = absl::ZeroDuration()};
  absl::StatusOr<Token> token = FindToken(common.token_file, IfMissing::kFail);
  // A coordinator that is still starting has not made its token yet.
  if (absl::IsUnauthenticated(token.status()))
    return absl::UnavailableError(token.status().message());
  GW_ASSIGN(target.token, std::move(token));
  GW_ASSIGN(v1::ClusterStatus status, FetchStatus(target));
  if (status.workers_size() >= workers) return status;
  return absl::UnavailableError(
      absl::StrCat("only ", status.workers_size(), " of ", workers, " workers have enrolled"));
}

}  // namespace

absl::Status RunStatus(const CommonFlags& common, const StatusFlags& flags) {
  GW_ASSIGN(const Address address, Address::Parse(flags.coordinator));
  const absl::Time deadline =
      absl::Now() + absl::Seconds(flags.wait_for_workers > 0 ? flags.wait_seconds : 0);
  absl::StatusOr<v1::ClusterStatus> status = Fetch(common, address, flags.wait_for_workers);
  while (absl::IsUnavailable(status.status()) && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(50));
    status = Fetch(common, address, flags.wait_for_workers);
  }
  GW_TRY(status.status());
  if (flags.json) {
    std::cout << ToJson(*status);
  } else {
    Print(address.ToString(), *status);
  }
  return absl::OkStatus();
}

}  // namespace gradweld
