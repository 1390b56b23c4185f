#pragma once

// Whole clusters in one process, with Links so small that every tensor takes many chunks.

#include <future>
#include <random>

#include "client/client.h"
#include "coordinator/service/coordinator.h"
#include "tests/support.h"
#include "worker/service/worker.h"

namespace gradweld {

using Floats = std::vector<float>;

struct ClusterShape {
  int ranks = 1;
  int workers = 1;
  int streams = 1;
  bool tcp = false;
  bool lend = false;    // Rank r reaches worker r in-process.
  bool delays = false;  // Every Stream stalls at random.
  int hosts = 1;        // Rank r is on host r % hosts, and so is worker r.
  std::string strategy;
  int64_t chunk_bytes = 4096;
  std::function<absl::StatusOr<MemoryInfo>()> probe;
  DeviceId workers_device;
};

inline Task Stall(unsigned seed) {
  std::minstd_rand random(seed);
  co_await Until([&] {
    if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
    return false;
  });
  co_return absl::OkStatus();
}

class TestCluster {
 public:
  explicit TestCluster(const ClusterShape& shape)
      : shape_(shape), streams_(shape.workers + shape.ranks) {
    unsigned seed = 0;
    for (Streams& streams : streams_) {
      streams = MakeStreams(shape.streams);
      for (const auto& stream : streams) {
        if (shape.delays) stalls_.Spawn(*stream, Stall(++seed));
      }
    }
    for (int w = 0; w < shape.workers; ++w) {
      workers_.push_back(Must(Worker::Create({.coordinator = target_,
                                              .name = "worker " + std::to_string(w),
                                              .host_identity = HostOf(w),
                                              .device = shape.workers_device,
                                              .memory_bytes = 1 << 30,
                                              .probe = shape.probe,
                                              .data = Address(),
                                              .advertise = Address().host,
                                              .reconnects = false},
                                             streams_[w])));
    }
  }

  // Runs `body(client)` on a thread for each rank, and returns what each returned.
  template <class Body>
  auto Run(Body body) {
    using Result = std::invoke_result_t<Body, Client&>;
    std::vector<std::future<Result>> ranks(shape_.ranks);
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      ranks[rank] = std::async(std::launch::async, [&, rank] {
        const std::unique_ptr<Client> client = Join(rank);
        Result result = body(*client);
        client->Leave();
        return result;
      });
    }
    std::vector<Result> results;
    results.reserve(ranks.size());
    for (auto& rank : ranks) results.push_back(rank.get());
    return results;
  }

  void Kill(int worker) { workers_[worker].reset(); }
  LinkHost& host() { return workers_[0]->link_host(); }

 private:
  std::string HostOf(int number) const { return std::to_string(number % shape_.hosts); }

  std::unique_ptr<Client> Join(int rank) {
    ClientOptions options{.coordinator = target_,
                          .job = "job",
                          .rank = rank,
                          .world_size = shape_.ranks,
                          .optimizes = true,
                          .fusion_strategy = shape_.strategy,
                          .host = HostOf(rank),
                          .force_tcp = shape_.tcp,
                          .link_sizes = LinkSizes{.window = 32 << 10, .ring = 64 << 10},
                          .chunk_bytes = shape_.chunk_bytes};
    if (shape_.lend && rank < shape_.workers) {
      options.local_worker = {workers_[rank]->info().incarnation(), &workers_[rank]->link_host()};
    }
    auto client = Must(Client::Create(options, streams_[shape_.workers + rank]));
    Must(client->AwaitStart());
    return client;
  }

  const ClusterShape shape_;
  std::vector<Streams> streams_;
  TaskGroup stalls_;
  const Token token_ = RandomToken();
  const std::unique_ptr<Coordinator> coordinator_ =
      Must(Coordinator::Create({.rpc = {.token = token_}, .quiet = true}));
  const CoordinatorTarget target_{.address = coordinator_->target(), .token = token_};
  std::vector<std::unique_ptr<Worker>> workers_;
};

inline Tensor TensorOf(Floats& values) {
  return {{.shape = {std::ssize(values)}}, BytesOf(values.data()).data()};
}

inline Floats Noise(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

}  // namespace gradweld
