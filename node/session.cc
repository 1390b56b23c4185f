#include "node/session.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/core/text.h"
#include "coordinator/service/coordinator.h"
#include "worker/service/worker.h"

namespace gradweld {
namespace {

// A few sleeping wake-ups.
constexpr std::chrono::microseconds kSpin(200);
// Each thread works on four rings for every other rank, and is far quicker if they all fit its
// core's own cache.
constexpr int64_t kChunkBytesAmongMany = 64 << 10;

// gRPC's threads do not survive a fork, so the first process to open a Session is the only one.
bool InFirstProcess() {
  static const pid_t first = getpid();
  return getpid() == first;
}

struct Lingering {
  absl::Mutex mutex;
  int sessions ABSL_GUARDED_BY(mutex) = 0;

  static Lingering& Get() {
    static auto* const lingering = new Lingering;
    return *lingering;
  }

  void Add(int change) {
    const absl::MutexLock lock(&mutex);
    sessions += change;
  }
};

std::pair<std::string, std::string> SplitWord(const std::string& text) {
  return absl::StrSplit(text, absl::MaxSplits(' ', 1));
}

}  // namespace

Session::Session(SessionOptions options) : options_(std::move(options)) {}
Session::~Session() = default;

bool Session::usable() const { return InFirstProcess(); }

absl::StatusOr<std::unique_ptr<Session>> Session::Open(SessionOptions options) {
  if (!InFirstProcess()) {
    return absl::FailedPreconditionError(
        "this process was forked from one that had already used gradweld. Start it with the "
        "'spawn' method instead.");
  }
  std::unique_ptr<Session> session(new Session(std::move(options)));
  GW_TRY(session->Start());
  session->options_.gather = nullptr;
  session->options_.cancelled = nullptr;
  return session;
}

absl::Status Session::Start() {
  if (!options_.job.empty()) return StartByName();
  const std::string mode = embedded() ? "unset" : "set";
  GW_ASSIGN(const auto profiles, Share(mode + " " + Whereabouts::Here().ToString()));
  std::vector<Whereabouts> ranks;
  for (const std::string& profile : profiles) {
    const auto [their_mode, whereabouts] = SplitWord(profile);
    if (their_mode != mode) {
      return absl::InvalidArgumentError(BothSides("GRADWELD_ADDRESS", options_.rank, mode,
                                                  static_cast<int>(ranks.size()), their_mode));
    }
    ranks.push_back(Whereabouts::Parse(whereabouts));
  }
  share_ = ShareOf(ranks, options_.rank, HostCpus().quota);
  const bool on_gpu = options_.device.kind == DeviceId::kCuda && !options_.offload;
  // A step waits for its slowest lane, so none should share a core with the thread that feeds a
  // GPU.
  const bool spares_core = options_.device.kind == DeviceId::kCuda && share_.threads >= 8;
  const int threads =
      on_gpu ? 1 : options_.settings.threads.value_or(share_.threads - (spares_core ? 1 : 0));
  // Daemons may be on these cores too.
  const bool has_cores = embedded() && !share_.oversubscribed && threads <= share_.threads;
  streams_ = has_cores ? MakeStreams(threads, kSpin, share_.homes) : MakeStreams(threads);

  GW_ASSIGN(const auto invitations, Share(options_.rank == 0 ? Invite() : std::string()));
  std::vector<std::string> words = absl::StrSplit(invitations[0], ' ');
  words.resize(3);
  GW_TRY(Share(Join(words[0], words[1], words[2])).status());
  return AwaitStart();
}

absl::Status Session::StartByName() {
  if (embedded()) {
    return absl::InvalidArgumentError(
        "a job's name is for finding it on daemons. Give their address, or set GRADWELD_ADDRESS.");
  }
  streams_ = MakeStreams(options_.settings.threads.value_or(1));
  GW_TRY(Join(options_.job, "", "").status());
  return AwaitStart();
}

absl::Status Session::AwaitStart() {
  GW_TRY(client_->AwaitStart(options_.cancelled));
  const bool expected = options_.rank != 0 || (embedded() && options_.world_size == 1);
  Log(expected ? Severity::kDebug : Severity::kInfo,
      absl::StrCat("rank ", options_.rank, " of ", options_.world_size, " reaches ",
                   client_->transports()));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Session::Share(
    const absl::StatusOr<std::string>& outcome) const {
  if (options_.world_size == 1) {
    GW_TRY(outcome.status());
    return std::vector<std::string>{*outcome};
  }
  GW_ASSIGN(auto all, options_.gather(absl::StrCat(outcome.status().raw_code(), " ",
                                                   outcome.value_or(MessageOf(outcome.status())))));
  GW_TRY(outcome.status());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const auto [number, text] = SplitWord(all[rank]);
    if (int code = 0; absl::SimpleAtoi(number, &code) && code != 0) {
      return absl::Status(static_cast<absl::StatusCode>(code),
                          absl::StrCat("rank ", rank, " could not start: ", text));
    }
    all[rank] = text;
  }
  return all;
}

absl::StatusOr<std::string> Session::ListeningHost() const {
  if (share_.local_ranks == options_.world_size) return Address().host;
  if (!options_.settings.interface.empty()) return HostOfInterface(options_.settings.interface);
  // On the rendezvous's own host its name often stands for loopback.
  for (const std::string& name : {options_.rendezvous_host, HostName()}) {
    absl::StatusOr<std::string> host = name.empty() ? Address().host : LocalHostTowards(name);
    if (host.ok() && !IsLoopback(*host).value_or(true)) return host;
  }
  return absl::FailedPreconditionError(
      "the ranks are on several hosts, and this one's address is not known. Set GRADWELD_INTERFACE "
      "to the network interface that they share.");
}

// An invitation is the job's name, then for an embedded job its coordinator and perhaps its token.
absl::StatusOr<std::string> Session::Invite() {
  std::string job = "job-" + RandomHex(8);
  if (!embedded()) return job;
  CoordinatorOptions options{.rpc = {.token = RandomToken()}, .quiet = true};
  const bool own_token = options_.settings.has_token && options_.world_size > 1;
  if (own_token) {
    GW_ASSIGN(options.rpc.token, FindToken({}, IfMissing::kFail));
  }
  if (share_.local_ranks < options_.world_size) {
    GW_ASSIGN(options.rpc.address.emplace().host, ListeningHost());
  }
  GW_ASSIGN(coordinator_, Coordinator::Create(options));
  return absl::StrCat(job, " ", coordinator_->target(), " ",
                      own_token ? "" : options.rpc.token.secret);
}

absl::StatusOr<std::string> Session::Join(const std::string& job, const std::string& address,
                                          const std::string& secret) {
  ClientOptions options{.coordinator = {.address = options_.settings.address},
                        .job = job,
                        .rank = options_.rank,
                        .world_size = options_.world_size,
                        .optimizes = options_.optimizes,
                        .device = options_.device,
                        .offload = options_.offload,
                        .fusion_strategy = options_.settings.fusion_strategy,
                        .timeout = options_.settings.timeout,
                        .force_tcp = options_.settings.force_tcp};
  CoordinatorTarget& coordinator = options.coordinator;
  if (secret.empty()) {
    GW_ASSIGN(coordinator.token, FindToken({}, IfMissing::kFail));
  } else {
    coordinator.token = {secret, "rank 0"};
  }
  if (embedded()) {
    coordinator.address = address;
    coordinator.name = "rank 0, which hosts the job's coordinator";
    GW_TRY(StartWorker(coordinator));
    if (share_.local_ranks == options_.world_size && options_.world_size > 2 &&
        !share_.oversubscribed && !options.force_tcp) {
      options.chunk_bytes = kChunkBytesAmongMany;
    }
    options.local_worker = {worker_->info().incarnation(), &worker_->link_host(),
                            std::bind_front(&Engine::Lend, &worker_->engine())};
  }
  GW_ASSIGN(client_, Client::Create(std::move(options), streams_));
  return "";
}

absl::Status Session::StartWorker(const CoordinatorTarget& coordinator) {
  const DeviceId id = options_.offload ? DeviceId() : options_.device;
  GW_ASSIGN(const auto device, Device::Open(id));
  GW_ASSIGN(const MemoryInfo memory, device->Memory());
  WorkerOptions options{.coordinator = coordinator,
                        .name = absl::StrCat("the worker in rank ", options_.rank),
                        .device = id,
                        .memory_bytes = memory.total,
                        .reconnects = false};
  if (options_.world_size > 1) {
    GW_ASSIGN(options.advertise, ListeningHost());
    options.data = Address{options.advertise};
  }
  GW_ASSIGN(worker_, Worker::Create(std::move(options), streams_));
  return absl::OkStatus();
}

void Session::Close(std::unique_ptr<Session> session) {
  if (!session->usable()) {
    std::ignore = session.release();
    return;
  }
  session->client_->Leave();
  if (!session->embedded() || session->options_.world_size == 1) return;
  // Unlike atexit, on_exit learns the status. A rank that has failed must go at once, since the
  // others may be waiting for it in code that is not ours.
  static const int registered = on_exit(
      [](int status, void* /*unused*/) {
        if (status == 0) AwaitClosed();
      },
      nullptr);
  std::ignore = registered;
  Lingering::Get().Add(1);
  std::thread([session = std::move(session)]() mutable {
    session->client_->AwaitEnd().IgnoreError();
    session.reset();
    Lingering::Get().Add(-1);
  }).detach();
}

void Session::AwaitClosed() {
  if (!InFirstProcess()) return;
  Lingering& lingering = Lingering::Get();
  const absl::MutexLock lock(&lingering.mutex);
  const auto none = [&] { return lingering.sessions == 0; };
  lingering.mutex.Await(absl::Condition(&none));
}

}  // namespace gradweld
