#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/rpc/connection.h"
#include "node/program/daemon.h"

namespace gradweld {
namespace {

// Worker processes that do not outlive this one, however it ends.
class Children {
 public:
  ~Children() {
    for (const pid_t pid : pids_) {
      kill(pid, SIGTERM);
      kill(pid, SIGCONT);
    }
    for (const pid_t pid : pids_) waitpid(pid, nullptr, 0);
  }

  absl::Status Start(std::vector<std::string> arguments) {
    std::vector<char*> argv;
    argv.reserve(arguments.size() + 1);
    for (std::string& argument : arguments) argv.push_back(argument.data());
    argv.push_back(nullptr);
    const pid_t parent = getpid();
    const pid_t pid = fork();
    if (pid < 0) return absl::ErrnoToStatus(errno, "cannot start a worker");
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      if (getppid() == parent) execv(argv[0], argv.data());
      _exit(1);
    }
    pids_.push_back(pid);
    return absl::OkStatus();
  }

  // Returns how many are still running.
  int Reap() {
    std::erase_if(pids_, [](pid_t pid) { return waitpid(pid, nullptr, WNOHANG) == pid; });
    return static_cast<int>(pids_.size());
  }

 private:
  std::vector<pid_t> pids_;
};

std::vector<std::string> WorkerCommand(const CommonFlags& common, const UpFlags& flags,
                                       const Address& coordinator, const Resources& resources) {
  const auto any_port = [](const std::string& address) {
    return Address{Address::Parse(address).value_or(Address()).host}.ToString();
  };
  std::error_code ignored;
  std::vector<std::string> command = {
      std::filesystem::read_symlink("/proc/self/exe", ignored),
      "worker",
      "--coordinator=" + coordinator.ToString(),
      "--listen=" + any_port(flags.listening.listen),
      "--metrics-listen=" + any_port(flags.listening.metrics_listen),
      "--data-port=0",
      "--device=" + resources.device.ToString(),
      absl::StrCat("--memory=", resources.memory_bytes),
      absl::StrCat("--streams=", resources.streams),
      "--stream-policy=" + flags.resources.stream_policy,
      "--log-level=" + common.log_level};
  if (!resources.pool_bytes.empty()) {
    command.push_back("--pool-size=" + absl::StrJoin(resources.pool_bytes, ","));
  }
  if (flags.listening.plaintext) command.emplace_back("--plaintext");
  if (!common.token_file.empty()) command.push_back("--token-file=" + common.token_file);
  return command;
}

}  // namespace

absl::Status RunUp(const CommonFlags& common, const UpFlags& flags) {
  BecomeDaemon();
  GW_ASSIGN(const Resources resources, ResolveResources(flags.resources, flags.workers));
  GW_ASSIGN(const Token token, FindToken(common.token_file, IfMissing::kCreate));
  GW_ASSIGN(const auto coordinator, StartCoordinator(token, flags.listening));
  GW_ASSIGN(Address address, Address::Parse(coordinator->target()));
  if (IsWildcard(address.host)) address.host = Address().host;

  Children workers;
  for (int i = 0; i < flags.workers; ++i) {
    GW_TRY(workers.Start(WorkerCommand(common, flags, address, resources)));
  }
  for (int enrolled = 0; enrolled < flags.workers;) {
    if (AwaitSignal(absl::Milliseconds(10)) == Signal::kStop) return absl::OkStatus();
    if (workers.Reap() < flags.workers) return absl::AbortedError("a worker could not start");
    enrolled = coordinator->GetStatus().workers_size();
  }
  Announce("ready: export GRADWELD_ADDRESS=" + address.ToString());
  while (AwaitSignal() != Signal::kStop) {
    if (workers.Reap() == 0) return absl::AbortedError("all of the workers have ended");
  }
  return absl::OkStatus();
}

}  // namespace gradweld
