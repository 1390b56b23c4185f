#include "client/client.h"

#include "tests/client/test_cluster.h"

namespace gradweld {
namespace {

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
    norms.push_back(static_cast<float>(report.verdict().report.grad_norm));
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
    for (const ClusterShape& shape : std::vector<ClusterShape>{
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
      for (const std::vector<Floats>& result : TestCluster(shape).Run(train)) {
        EXPECT_TRUE(result == expected) << "clips " << clips << ", workers " << shape.workers;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Client, RanksTest, testing::Values(1, 2, 3, 4, 7),
                         testing::PrintToStringParamName());

TEST(Client, LosingAWorkerInMidCollectiveNamesItOnEveryRank) {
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
        const Handle handle = client.Submit({Collective::kAllReduce, {TensorOf(values)}});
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

TEST(Client, AWorkerWhoseDeviceFailsEndsItsJobs) {
  std::atomic<bool> broken = false;
  TestCluster cluster({.ranks = 2, .probe = [&]() -> absl::StatusOr<MemoryInfo> {
                         if (broken) return absl::InternalError("CUDA failed");
                         return HostMemory();
                       }});
  const auto errors = cluster.Run([&](Client& client) {
    Train(client, true, 1);
    Must(client.Meet("end", "").Wait());
    broken = true;
    return client.AwaitEnd();
  });
  EXPECT_THAT(errors, testing::Each(FailsWith(absl::StatusCode::kUnavailable,
                                              "worker 0 is unhealthy (CUDA failed)")));
}

TEST(Client, GpuWorkersReduceAcrossHosts) {
  const DeviceId gpu{.kind = DeviceId::kCuda};
  if (!Device::Open(gpu).ok()) GTEST_SKIP() << "needs a GPU";
  const auto reduce = [](Client& client) {
    Floats values = Noise(3000017, client.options().rank);
    Must(client.Submit({Collective::kAllReduce, {TensorOf(values)}}).Wait());
    return values;
  };
  ClusterShape shape{.ranks = 4, .workers = 2, .hosts = 2};
  const std::vector<Floats> expected = TestCluster(shape).Run(reduce);
  shape.workers_device = gpu;
  EXPECT_TRUE(TestCluster(shape).Run(reduce) == expected);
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
