// Whole clusters in one process, with Links so small that every tensor takes many chunks.

#include "client/client.h"

#include <future>
#include <random>

#include "coordinator/service/coordinator.h"
#include "tests/support.h"
#include "worker/service/worker.h"

namespace gradweld {
namespace {

using Floats = std::vector<float>;

struct Layout {
  int ranks = 1;
  int workers = 1;
  int streams = 1;
  bool tcp = false;
  bool lend = false;    // Rank r reaches worker r in-process.
  bool delays = false;  // Every Stream stalls at random.
};

Task Stall(unsigned seed) {
  std::minstd_rand random(seed);
  co_await Until([&] {
    if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
    return false;
  });
  co_return absl::OkStatus();
}

class TestCluster {
 public:
  explicit TestCluster(const Layout& layout)
      : layout_(layout), streams_(layout.workers + layout.ranks) {
    unsigned seed = 0;
    for (Streams& streams : streams_) {
      streams = MakeStreams(layout.streams);
      for (const auto& stream : streams) {
        if (layout.delays) stalls_.Spawn(*stream, Stall(++seed));
      }
    }
    for (int w = 0; w < layout.workers; ++w) {
      workers_.push_back(Must(Worker::Create({.coordinator = target_,
                                              .name = "worker " + std::to_string(w),
                                              .memory_bytes = 1 << 30,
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
    std::vector<std::future<Result>> ranks(layout_.ranks);
    for (int rank = 0; rank < layout_.ranks; ++rank) {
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
  std::unique_ptr<Client> Join(int rank) {
    ClientOptions options{.coordinator = target_,
                          .job = "job",
                          .rank = rank,
                          .world_size = layout_.ranks,
                          .force_tcp = layout_.tcp,
                          .link_sizes = LinkSizes{.window = 32 << 10, .ring = 64 << 10}};
    if (layout_.lend && rank < layout_.workers) {
      options.local_worker = {workers_[rank]->info().incarnation(), &workers_[rank]->link_host()};
    }
    auto client = Must(Client::Create(options, streams_[layout_.workers + rank]));
    Must(client->AwaitStart());
    return client;
  }

  const Layout layout_;
  std::vector<Streams> streams_;
  TaskGroup stalls_;
  const Token token_ = RandomToken();
  const std::unique_ptr<Coordinator> coordinator_ =
      Must(Coordinator::Create({.rpc = {.token = token_}, .quiet = true}));
  const CoordinatorTarget target_{.address = coordinator_->target(), .token = token_};
  std::vector<std::unique_ptr<Worker>> workers_;
};

Tensor TensorOf(Floats& values) {
  return {{.shape = {std::ssize(values)}}, BytesOf(values.data()).data()};
}

Floats Noise(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

// Returns the weights after a few steps, and each step's norm. Gradients go missing at random.
std::vector<Floats> Train(Client& client, bool clips, int steps = 4) {
  std::vector<Floats> weights;
  std::vector<TensorSpec> specs;
  for (const int64_t count : {1, 300001, 4096, 0, 4097, 77, 130000}) {
    weights.push_back(Noise(count, 1));
    specs.push_back({.shape = {count}, .moments = 2});
  }
  const auto route = Must(client.SealParameters(Rule::kAdam, clips, specs));
  std::minstd_rand random(1 + client.options().rank);
  Floats norms;
  for (int step = 0; step < steps; ++step) {
    StepRequest request{
        .groups = {{.lr = 0.01, .weight_decay = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8}}};
    if (clips) request.max_grad_norm = 1;
    std::vector<Floats> gradients;
    for (Floats& weight : weights) {
      gradients.push_back(Noise(std::ssize(weight), random()));
      request.group_of.push_back(0);
      request.weights.push_back(TensorOf(weight).data);
      request.gradients.push_back(random() % 4 == 0 ? nullptr : TensorOf(gradients.back()).data);
    }
    Must(Must(client.Step(route, request)).Wait());
    const Handle report = client.ReadReport(route);
    Must(report.Wait());
    norms.push_back(report.report().grad_norm);
  }
  weights.push_back(norms);
  return weights;
}

class RanksTest : public testing::TestWithParam<int> {};

TEST_P(RanksTest, BitsDoNotDependOnWorkersThreadsTransportOrTiming) {
  const int ranks = GetParam();
  for (const bool clips : {false, true}) {
    const auto train = [&](Client& client) { return Train(client, clips); };
    const std::vector<Floats> expected = TestCluster({ranks}).Run(train)[0];
    EXPECT_NE(expected[1], Noise(300001, 1));
    for (const Layout& layout : std::vector<Layout>{
             {.ranks = ranks, .workers = 1, .streams = 3, .lend = true},
             {.ranks = ranks, .workers = 2, .streams = 2, .tcp = true},
             {.ranks = ranks, .workers = 3, .streams = 1, .delays = true},
             {.ranks = ranks,
              .workers = 3,
              .streams = 2,
              .tcp = true,
              .lend = true,
              .delays = true},
         }) {
      for (const std::vector<Floats>& result : TestCluster(layout).Run(train)) {
        EXPECT_TRUE(result == expected) << "clips " << clips << ", workers " << layout.workers;
      }
    }
  }
}

TEST_P(RanksTest, CollectivesGiveClosedFormAnswersAtEveryLength) {
  const int ranks = GetParam();
  const auto ramp = [](int64_t count, int slope, int start) {
    Floats values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(slope * i + start);
    return values;
  };
  for (const bool tcp : {false, true}) {
    TestCluster({.ranks = ranks, .workers = 2, .streams = 2, .tcp = tcp, .lend = true})
        .Run([&](Client& client) {
          const int rank = client.options().rank;
          for (const int64_t count : {0, 1, 33, 4096, 4097, 400000}) {
            std::vector<Floats> data(3, ramp(count, 1, 2 * rank));
            const std::vector<Handle> handles = {
                Must(client.AllReduce({TensorOf(data[0])}, false)),
                Must(client.AllReduce({TensorOf(data[1])}, true)),
                Must(client.Broadcast({TensorOf(data[2])}, ranks - 1))};
            for (const Handle& handle : handles) Must(handle.Wait());
            EXPECT_TRUE(data[0] == ramp(count, ranks, ranks * (ranks - 1))) << count;
            EXPECT_TRUE(data[1] == ramp(count, 1, ranks - 1)) << count;
            EXPECT_TRUE(data[2] == ramp(count, 1, 2 * (ranks - 1))) << count;
          }
          return true;
        });
  }
}

INSTANTIATE_TEST_SUITE_P(Client, RanksTest, testing::Values(1, 2, 3, 4, 7),
                         testing::PrintToStringParamName());

TEST(Client, AMismatchTouchesNothingAndTheNextOperationWorks) {
  TestCluster({.ranks = 2, .workers = 2}).Run([](Client& client) {
    Floats same(200000, 1);
    Floats other(200001, 1);
    Must(Must(client.AllReduce({TensorOf(same)}, false)).Wait());
    EXPECT_THAT(
        Must(client.AllReduce({TensorOf(client.options().rank == 0 ? same : other)}, false)).Wait(),
        FailsWith(absl::StatusCode::kInvalidArgument,
                  "float32[200000] on rank 0 but float32[200001] on rank 1"));
    Must(Must(client.AllReduce({TensorOf(same)}, false)).Wait());
    EXPECT_TRUE(same == Floats(200000, 4) && other == Floats(200001, 1));
    return true;
  });
}

TEST(Client, ShapesThatNeverRepeatOutliveTheRouteCache) {
  TestCluster({.ranks = 2}).Run([](Client& client) {
    for (int i = 0; i < 600; ++i) {
      Floats values(1 + i % 300, 1);
      Must(Must(client.AllReduce({TensorOf(values)}, false)).Wait());
      EXPECT_EQ(values.back(), 2);
    }
    return true;
  });
}

TEST(Client, LosingAWorkerInMidStepNamesItOnEveryRank) {
  for (int trial = 0; trial < 6; ++trial) {
    TestCluster cluster({.ranks = 3,
                         .workers = 3,
                         .streams = 2,
                         .tcp = trial % 2 == 0,
                         .lend = true,
                         .delays = true});
    const auto errors = cluster.Run([&](Client& client) {
      std::jthread killer;
      Floats values(500000);
      for (int step = 0;; ++step) {
        const Handle handle = Must(client.AllReduce({TensorOf(values)}, false));
        if (step == 1 && client.options().rank == 0) {
          killer = std::jthread([&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(trial));
            cluster.Kill(2);
          });
        }
        if (!handle.Wait().ok()) return client.AwaitEnd();
      }
    });
    for (const absl::Status& error : errors) {
      EXPECT_THAT(error, FailsWith(absl::StatusCode::kUnavailable, "worker 2"));
    }
  }
}

TEST(Client, ALinkNeedsTheJobsKey) {
  TestCluster cluster({});
  cluster.Run([&](Client& /*client*/) {
    EXPECT_EQ(cluster.host().Accept({.job = 1}, nullptr), LinkHost::NoSuchJob());
    return true;
  });
}

}  // namespace
}  // namespace gradweld
