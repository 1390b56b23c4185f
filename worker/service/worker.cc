#include "worker/service/worker.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "worker/streams/report.h"

namespace gradweld {
namespace {

std::shared_ptr<Arena> MakeArena(const WorkerOptions& options, int streams,
                                 const std::shared_ptr<Device>& device) {
  const Arena::Backing backing = Arena::Backing::Of(device);
  if (options.pool_bytes.empty()) return Arena::Shared(backing, options.memory_bytes, streams);
  return std::make_shared<Arena>(backing, options.memory_bytes, options.pool_bytes);
}

}  // namespace

Worker::Worker(WorkerOptions options, const Streams& streams, const std::shared_ptr<Device>& device)
    : options_(std::move(options)),
      assignments_(MakeArena(options_, static_cast<int>(streams.size()), device),
                   Arena::Shared(Arena::Backing::StagingOf(device), HostMemory().total,
                                 static_cast<int>(streams.size())),
                   options_.policy),
      engine_(streams, options_.device, assignments_, [this](JobId job, const absl::Status& error) {
        connection()->Send(FailureReport(job, error));
      }) {
  info_.set_incarnation(RandomHex(16));
  info_.set_host(HostName());
  info_.set_host_identity(options_.host_identity);
  info_.set_pid(getpid());
  info_.set_device_kind(static_cast<v1::DeviceKind>(options_.device.kind));
  info_.set_device_index(options_.device.index);
  info_.set_streams(static_cast<int>(streams.size()));
  info_.set_memory_bytes(options_.memory_bytes);
  if (options_.device.kind == DeviceId::kCpu) info_.set_memory_pool(MemoryIdentity());
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Create(WorkerOptions options,
                                                       const Streams& streams) {
  GW_ASSIGN(const std::shared_ptr<Device> device, Device::Open(options.device));
  std::unique_ptr<Worker> worker(new Worker(std::move(options), streams, device));
  worker->Probe();
  GW_TRY(worker->Listen());
  GW_TRY(worker->Enroll(worker->options_.coordinator.patience));
  worker->thread_ = std::thread([self = worker.get()] {
    self->Attend();
    self->stopped_.Notify();
  });
  return worker;
}

Worker::~Worker() {
  stopping_.Notify();
  if (!thread_.joinable()) return;
  v1::Report report;
  report.mutable_leave();
  connection()->Send(report);
  stopped_.WaitForNotificationWithTimeout(absl::Milliseconds(500));
  connection()->Cancel();
  thread_.join();
}

absl::Status Worker::Listen() {
  const auto advertised = [&](const Address& bound) {
    return Address{options_.advertise, bound.port}.ToString();
  };
  const absl::MutexLock lock(&mutex_);  // A status call may come before info_ is complete.
  if (options_.rpc) {
    const WorkerHandler handler{
        [this] { return Status(); },
        [this](const v1::StreamsRequest& request) { return ManageStreams(assignments_, request); }};
    GW_ASSIGN(server_, RpcServer::ForWorker({options_.rpc, options_.coordinator.token}, handler));
    server_->SetHealthy(false);
    GW_ASSIGN(const Address bound, Address::Parse(server_->target()));
    info_.set_address(advertised(bound));
  }
  if (options_.data) {
    GW_ASSIGN(listener_, Listener::Create(*options_.data, engine_));
    info_.set_data_address(advertised(listener_->endpoint().tcp));
    info_.set_data_socket(listener_->endpoint().local_socket);
  }
  if (options_.metrics) {
    GW_ASSIGN(metrics_, MetricsServer::Create(*options_.metrics, [this] { return Metrics(); }));
    const Address& bound = metrics_->address();
    info_.set_metrics_address(IsWildcard(bound.host) ? advertised(bound) : bound.ToString());
  }
  info_.set_name(options_.name.empty()
                     ? absl::StrCat("the worker at ", info_.address(), " (pid ", info_.pid(), ")")
                     : options_.name);
  return absl::OkStatus();
}

absl::Status Worker::Enroll(absl::Duration patience) {
  CoordinatorTarget target = options_.coordinator;
  target.patience = patience;
  GW_ASSIGN(const std::shared_ptr<Connection> connection, Connection::Open(target));
  v1::Report report;
  *report.mutable_enroll() = info_;
  connection->Send(report);
  v1::Command command;
  while (!command.has_enrolled()) {
    GW_ASSIGN(command, connection->Next());
    if (command.has_end()) return FromProto(command.end());
  }
  const absl::MutexLock lock(&mutex_);
  if (server_) server_->SetHealthy(probed_.ok());
  id_ = command.enrolled();
  connection_ = connection;
  if (stopping_.HasBeenNotified()) connection_->Cancel();
  return absl::OkStatus();
}

void Worker::Attend() {
  while (true) {
    const absl::Status reason = Obey(*connection());
    engine_.CloseAll();
    if (stopping_.HasBeenNotified() || !options_.reconnects) return;

    if (server_) server_->SetHealthy(false);
    Log(Severity::kWarning, MessageOf(reason) + ". Waiting for a coordinator at that address.");
    do {
      if (stopping_.WaitForNotificationWithTimeout(kPingInterval)) return;
    } while (!Enroll(absl::ZeroDuration()).ok());
    Log(Severity::kInfo, "enrolled again");
  }
}

absl::Status Worker::Obey(Connection& connection) {
  const auto acknowledge = [&](JobId job, RouteId route, const absl::Status& outcome) {
    v1::Report report;
    report.mutable_ack()->set_job(job);
    report.mutable_ack()->set_route(route);
    *report.mutable_ack()->mutable_error() = ToProto(Annotate(info_.name(), outcome));
    connection.Send(report);
  };
  while (true) {
    GW_ASSIGN(const v1::Command command, connection.Next());
    if (command.has_ping()) {
      Probe();
      v1::Report report;
      report.mutable_worker_heartbeat()->set_ping(command.ping());
      *report.mutable_worker_heartbeat()->mutable_stats() = Stats();
      connection.Send(report);
    } else if (command.has_open_job()) {
      acknowledge(command.open_job().job(), 0, engine_.Open(command.open_job()));
    } else if (command.has_install_route()) {
      const v1::InstallRoute& install = command.install_route();
      acknowledge(install.job(), install.route().id(), engine_.Install(install));
    } else if (command.has_drop_route()) {
      engine_.Drop(command.drop_route());
    } else if (command.has_close_job()) {
      engine_.Close(command.close_job());
    } else if (command.has_end()) {
      return FromProto(command.end());
    }
  }
}

std::shared_ptr<Connection> Worker::connection() {
  const absl::MutexLock lock(&mutex_);
  return connection_;
}

// A CUDA error leaves nothing of a process's GPU usable, so it does not pass.
void Worker::Probe() {
  if (!options_.probe) return;
  const absl::StatusOr<MemoryInfo> probed = options_.probe();
  const absl::MutexLock lock(&mutex_);
  if (!probed_.ok()) return;
  probed_ = probed;
  if (probed.ok()) return;
  if (server_) server_->SetHealthy(false);
  Log(Severity::kError,
      MessageOf(probed.status()) + ". This worker takes no jobs until restarted.");
}

v1::WorkerStats Worker::Stats() {
  v1::WorkerStats stats = engine_.Stats();
  const absl::MutexLock lock(&mutex_);
  stats.set_fault(MessageOf(probed_.status()));
  if (options_.probe && probed_.ok()) stats.set_device_free_bytes(probed_->free);
  return stats;
}

v1::WorkerStatus Worker::Status() {
  v1::WorkerStatus status;
  *status.mutable_stats() = Stats();
  const absl::MutexLock lock(&mutex_);
  status.set_id(id_);
  *status.mutable_info() = info_;
  return status;
}

std::vector<Metric> Worker::Metrics() {
  const v1::WorkerStats stats = Stats();
  std::vector<Metric> metrics = {
      {"gradweld_worker_healthy", "0 once its device has failed.", stats.fault().empty()},
      {"gradweld_worker_jobs", "Jobs with lanes on this worker.", stats.jobs()},
      {"gradweld_worker_links", "Open links to ranks.", stats.links()},
      {"gradweld_worker_memory_bytes", "The budget of its pools.", options_.memory_bytes},
      {"gradweld_worker_state_bytes", "Optimizer state held.", stats.state_bytes()},
      {"gradweld_worker_buffer_bytes", "Transfer buffers held.", stats.buffer_bytes()},
      {"gradweld_worker_updated_elements_total", "Elements passed to the update kernel.",
       stats.updated_elements()},
  };
  for (const v1::Traffic& traffic : stats.traffic()) {
    const std::map<std::string, std::string> labels = {{"transport", traffic.transport()}};
    metrics.push_back({"gradweld_worker_received_bytes_total", "Tensor bytes taken from ranks.",
                       traffic.received_bytes(), labels});
    metrics.push_back({"gradweld_worker_sent_bytes_total", "Tensor bytes given to ranks.",
                       traffic.sent_bytes(), labels});
  }
  std::ranges::move(StreamMetrics(assignments_), std::back_inserter(metrics));
  return metrics;
}

}  // namespace gradweld
