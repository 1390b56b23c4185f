#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/core/text.h"
#include "common/telemetry/log.h"
#include "node/program/commands.h"
#include "node/program/toml_config.h"

namespace gradweld {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

// --metrics-listen can also be set by GRADWELD_METRICS_LISTEN.
CLI::Option* FromEnvironment(CLI::Option* option) {
  const std::string name = absl::StrReplaceAll(option->get_lnames().front(), {{"-", "_"}});
  return option->envname("GRADWELD_" + absl::AsciiStrToUpper(name));
}

template <class T>
CLI::Option* Add(CLI::App& app, const char* name, T& value, const char* type, const char* help) {
  CLI::Option* option = FromEnvironment(app.add_option(name, value, help))->type_name(type);
  return value == T() ? option : option->capture_default_str();
}

void AddAddress(CLI::App& app, std::string& address) {
  Add(app, "--coordinator,--address", address, "HOST:PORT", "The coordinator's address")
      ->envname("GRADWELD_ADDRESS");
}

void AddListening(CLI::App& app, ListenFlags& flags) {
  Add(app, "--listen", flags.listen, "HOST:PORT", "Where to serve gRPC; port 0 picks a free one");
  Add(app, "--metrics-listen", flags.metrics_listen, "HOST:PORT", "Where to serve Prometheus");
  FromEnvironment(app.add_flag("--plaintext", flags.plaintext,
                               "Allow listening beyond loopback, without encryption"));
}

CLI::Option* TakesSizes(CLI::Option* option) {
  return option->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 60).description(""));
}

void AddResources(CLI::App& app, ResourceFlags& flags) {
  Add(app, "--device", flags.device, "cpu|cuda:N", "Where a worker keeps state and computes");
  TakesSizes(
      Add(app, "--memory", flags.memory, "SIZE",
          "The budget of a worker's pools, such as 64GiB; by default its share of the device"));
  Add(app, "--streams", flags.streams, "N", "A worker's threads; by default its share of the cores")
      ->check(CLI::Range(1, 1024).description(""));
  TakesSizes(Add(app, "--pool-size", flags.pool_sizes, "SIZE[,...]",
                 "The size of each stream's pool, or one for all; by default equal shares of "
                 "--memory"))
      ->delimiter(',');
  Add(app, "--stream-policy", flags.stream_policy, "NAME",
      "How an operation gets a stream: round_robin, least_load or most_free");
}

void AddStreams(CLI::App& app, StreamsFlags& flags) {
  AddAddress(app, flags.coordinator);
  Add(app, "--worker", flags.worker, "ID", "Only this worker");
  Add(app, "--find", flags.find, "OPERATION", "Show only this operation's assignment");
  // A stray variable must not turn a report into a change.
  app.add_option("--pin", flags.pin, "Move an operation to a stream, for good")
      ->type_name("OPERATION=STREAM");
  app.add_option("--unassign", flags.unassign, "Let it get a stream anew when it next runs")
      ->type_name("OPERATION");
  app.add_flag("--clear", flags.clear, "Unassign all operations");
  app.add_flag("--rebalance", flags.rebalance,
               "Move operations from crowded streams to light ones");
  Add(app, "--tolerance", flags.tolerance, "FRACTION",
      "How far from the mean a load may be, and still be called balanced");
  FromEnvironment(app.add_flag("--json", flags.json, "Print JSON"));
}

CLI::App& AddCommand(CLI::App& app, const char* name, const char* help,
                     const std::string& example) {
  return *app.add_subcommand(name, help)
              ->footer(
                  "Every command also takes --config, --token-file and --log-level.\n\nExample:\n "
                  " " +
                  example);
}

int Main(int argc, char** argv) {
  CLI::App app("Runs PyTorch's optimizer step on a cluster of workers.", "gradweld");
  app.set_version_flag("--version", GRADWELD_VERSION);
  app.require_subcommand(0, 1)->fallthrough()->config_formatter(std::make_shared<TomlConfig>(app));
  const char* variable =
      std::getenv("GRADWELD_CONFIG");  // CLI11 reads the file before any variable.
  const std::string config = variable == nullptr ? "" : variable;
  app.set_config("--config", config, "A TOML file of flags, with a [section] for each command",
                 !config.empty());
  CommonFlags common;
  Add(app, "--token-file", common.token_file, "PATH",
      "The cluster's token; by default GRADWELD_TOKEN, else ~/.config/gradweld/token");
  Add(app, "--log-level", common.log_level, "LEVEL", "debug, info, warning or error");

  UpFlags up_flags;
  CLI::App& up = AddCommand(app, "up", "Run a coordinator and workers on this host until Ctrl-C",
                            "gradweld up --workers 2");
  Add(up, "--workers", up_flags.workers, "N", "How many workers to start")
      ->check(CLI::Range(1, 256).description(""));
  AddListening(up, up_flags.listening);
  AddResources(up, up_flags.resources);

  ListenFlags coordinator_flags{.listen = kDefaultAddress};
  CLI::App& coordinator = AddCommand(app, "coordinator", "Run a coordinator",
                                     "gradweld coordinator --listen 0.0.0.0:7411 --plaintext");
  AddListening(coordinator, coordinator_flags);

  WorkerFlags worker_flags;
  CLI::App& worker = AddCommand(app, "worker", "Run a worker",
                                "gradweld worker --coordinator 127.0.0.1:7411 --memory 64GiB");
  AddAddress(worker, worker_flags.coordinator);
  AddListening(worker, worker_flags.listening);
  Add(worker, "--advertise", worker_flags.advertise, "HOST", "The name by which trainers reach it");
  Add(worker, "--data-port", worker_flags.data_port, "PORT",
      "The TCP port for tensors; by default a free one");
  AddResources(worker, worker_flags.resources);

  StatusFlags status_flags;
  CLI::App& status = AddCommand(app, "status", "Show a cluster's workers and jobs",
                                "gradweld status --wait-for-workers 2 --json");
  AddAddress(status, status_flags.coordinator);
  Add(status, "--wait-for-workers", status_flags.wait_for_workers, "N",
      "First wait for the coordinator and this many workers");
  Add(status, "--wait-seconds", status_flags.wait_seconds, "SECONDS", "How long to wait for them");
  FromEnvironment(status.add_flag("--json", status_flags.json, "Print JSON"));

  StreamsFlags streams_flags;
  CLI::App& streams = AddCommand(app, "streams", "Show or rebalance the workers' streams and pools",
                                 "gradweld streams --rebalance");
  AddStreams(streams, streams_flags);

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kMisused;
  }
  absl::Status outcome = SetLogLevel(common.log_level);
  if (outcome.ok() && up) outcome = RunUp(common, up_flags);
  if (outcome.ok() && coordinator) outcome = RunCoordinator(common, coordinator_flags);
  if (outcome.ok() && worker) outcome = RunWorker(common, worker_flags);
  if (outcome.ok() && status) outcome = RunStatus(common, status_flags);
  if (outcome.ok() && streams) outcome = RunStreams(common, streams_flags);
  if (outcome.ok()) return 0;
  std::cerr << "gradweld: " << Printable(MessageOf(outcome)) << '\n';
  return absl::IsInvalidArgument(outcome) ? kMisused : kFailed;
}

}  // namespace
}  // namespace gradweld

int main(int argc, char** argv) { return gradweld::Main(argc, argv); }
