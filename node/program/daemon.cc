#include "node/program/daemon.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/core/text.h"
#include "common/device/host.h"
#include "node/gateway.h"
#include "worker/service/worker.h"

namespace gradweld {
namespace {

sigset_t AwaitedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGCHLD}) sigaddset(&signals, number);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // nohup ignores it.
  return signals;
}

void AwaitStop() {
  while (AwaitSignal() != Signal::kStop) {
  }
}

absl::StatusOr<Address> ParseFlag(const std::string& flag, const std::string& text) {
  absl::StatusOr<Address> address = Address::Parse(text);
  GW_TRY(Annotate(flag, address.status()));
  return address;
}

absl::StatusOr<Address> ListenAddress(const ListenFlags& flags) {
  GW_ASSIGN(Address address, ParseFlag("--listen", flags.listen));
  GW_ASSIGN(const bool loopback, IsLoopback(address.host));
  if (loopback || flags.plaintext) return address;
  return absl::InvalidArgumentError(
      "on " + address.ToString() +
      " tokens and tensors would cross the network unencrypted. Pass --plaintext if you trust it.");
}

}  // namespace

void BecomeDaemon() {
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  const sigset_t signals = AwaitedSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

Signal AwaitSignal(absl::Duration timeout) {
  const sigset_t signals = AwaitedSignals();
  const timespec limit = absl::ToTimespec(timeout);
  const int number =
      sigtimedwait(&signals, nullptr, timeout == absl::InfiniteDuration() ? nullptr : &limit);
  if (number < 0) return Signal::kNone;
  return number == SIGCHLD ? Signal::kChildEnded : Signal::kStop;
}

void Announce(const std::string& line) { std::cout << line + "\n" << std::flush; }

absl::StatusOr<std::unique_ptr<Coordinator>> StartCoordinator(const Token& token,
                                                              const ListenFlags& flags) {
  CoordinatorOptions options{.rpc = {.token = token}};
  GW_ASSIGN(options.rpc.address, ListenAddress(flags));
  GW_ASSIGN(options.metrics, ParseFlag("--metrics-listen", flags.metrics_listen));
  options.collect = [token](const std::string& target, CollectStream& stream) {
    return ServeCollect({.address = target, .token = token}, stream);
  };
  GW_ASSIGN(auto coordinator, Coordinator::Create(options));
  Announce(absl::StrCat("coordinator listening on ", coordinator->target(), ", metrics on http://",
                        coordinator->metrics_address(), "/metrics"));
  return coordinator;
}

absl::StatusOr<Resources> ResolveResources(const ResourceFlags& flags, int workers) {
  GW_ASSIGN(const DeviceId id, DeviceId::Parse(flags.device));
  GW_ASSIGN(const auto device, Device::Open(id));
  GW_ASSIGN(const MemoryInfo memory, device->Memory());
  const int streams = id.kind == DeviceId::kCuda ? 1 : std::max(1, HostCpus().Cores() / workers);
  Resources resources{.device = id,
                      .memory_bytes = flags.memory > 0 ? flags.memory : memory.total / workers,
                      .streams = flags.streams > 0 ? flags.streams : streams,
                      .pool_bytes = flags.pool_sizes};
  const absl::StatusOr<StreamPolicy> policy = ParseStreamPolicy(flags.stream_policy);
  GW_TRY(Annotate("--stream-policy", policy.status()));
  resources.policy = *policy;
  std::vector<int64_t>& sizes = resources.pool_bytes;
  if (sizes.size() == 1) sizes.assign(resources.streams, flags.pool_sizes[0]);
  if (sizes.empty()) return resources;
  if (std::ssize(sizes) != resources.streams) {
    return Invalid("--pool-size has ", sizes.size(), " sizes for ", resources.streams, " streams");
  }
  if (std::ranges::max(sizes) <= resources.memory_bytes) return resources;
  return Invalid("--pool-size of ", FormatExactBytes(std::ranges::max(sizes)),
                 " is more than the --memory of ", FormatExactBytes(resources.memory_bytes));
}

absl::Status RunCoordinator(const CommonFlags& common, const ListenFlags& flags) {
  BecomeDaemon();
  GW_ASSIGN(const Token token, FindToken(common.token_file, IfMissing::kCreate));
  GW_ASSIGN(const auto coordinator, StartCoordinator(token, flags));
  AwaitStop();
  return absl::OkStatus();
}

absl::Status RunWorker(const CommonFlags& common, const WorkerFlags& flags) {
  BecomeDaemon();
  GW_ASSIGN(const Resources resources, ResolveResources(flags.resources, 1));
  GW_ASSIGN(const Address coordinator, ParseFlag("--coordinator", flags.coordinator));
  GW_ASSIGN(const Address listen, ListenAddress(flags.listening));
  WorkerOptions options{.coordinator = {.address = coordinator.ToString()},
                        .device = resources.device,
                        .memory_bytes = resources.memory_bytes,
                        .pool_bytes = resources.pool_bytes,
                        .policy = resources.policy,
                        .rpc = listen,
                        .data = Address{listen.host, flags.data_port},
                        .advertise = flags.advertise.empty() ? listen.host : flags.advertise};
  GW_ASSIGN(options.metrics, ParseFlag("--metrics-listen", flags.listening.metrics_listen));
  GW_ASSIGN(options.coordinator.token, FindToken(common.token_file, IfMissing::kCreate));
  if (IsWildcard(options.advertise)) {
    GW_ASSIGN(options.advertise, LocalHostTowards(coordinator.host));
    if (IsLoopback(options.advertise).value_or(false)) options.advertise = HostName();
  }

  GW_ASSIGN(const std::shared_ptr<Device> device, Device::Open(resources.device));
  options.probe = [device]() -> absl::StatusOr<MemoryInfo> {
    GW_TRY(device->Health());
    return device->Memory();
  };

  const Streams streams = MakeStreams(resources.streams);
  GW_ASSIGN(const auto worker, Worker::Create(std::move(options), streams));
  const v1::WorkerInfo& info = worker->info();
  Announce(absl::StrCat("worker listening on ", info.address(), ", metrics on http://",
                        info.metrics_address(), "/metrics, data on ", info.data_address(), " (",
                        resources.device.ToString(), ", streams: ", info.streams(),
                        ", memory: ", FormatBytes(info.memory_bytes()), ")"));
  AwaitStop();
  return absl::OkStatus();
}

}  // namespace gradweld
