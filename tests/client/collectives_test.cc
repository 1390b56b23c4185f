#include <cstring>
#include <deque>
#include <numeric>

#include "tests/client/test_cluster.h"

namespace gradweld {
namespace {

using enum Collective;

// Differs for every rank and element, and sums without rounding.
Floats Distinct(int rank, int64_t count, int64_t from = 0) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(8 * (from + i) + rank);
  return values;
}

Floats Total(int ranks, int64_t count, int64_t from = 0) {
  Floats values(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(values, Distinct(rank, count, from), values.begin(), std::plus<>());
  }
  return values;
}

Floats FromEach(int ranks, int64_t count, int64_t from = 0) {
  Floats values;
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::copy(Distinct(rank, count, from), std::back_inserter(values));
  }
  return values;
}

// One rank's side of an operation, and what its tensors must hold afterwards.
struct Trial {
  Collective collective;
  Floats input;
  Floats expected_input;
  Floats expected_output;
  int root = 0;
  Floats output;
};

std::deque<Trial> TrialsOf(int rank, int ranks, int64_t count) {
  const int root = ranks - 1;
  const Floats own = Distinct(rank, count);
  const Floats wide = Distinct(rank, count * ranks);
  std::deque<Trial> trials = {
      {kAllReduce, own, Total(ranks, count)},
      {kReduce, own, rank == root ? Total(ranks, count) : own, {}, root},
      {kBroadcast, own, Distinct(root, count), {}, root},
      {kAllGather, own, own, FromEach(ranks, count)},
      {kGather, own, own, rank == root ? FromEach(ranks, count) : Floats(), root},
      {kReduceScatter, wide, wide, Total(ranks, count, rank * count)},
      {kScatter, wide, wide, Distinct(root, count, rank * count), root},
      {kAllToAll, wide, wide, FromEach(ranks, count, rank * count)},
      {kBarrier},
  };
  if (ranks > 1) {
    const int before = (rank + ranks - 1) % ranks;
    trials.push_back({kSend, own, own, {}, (rank + 1) % ranks});
    trials.push_back({kRecv, {}, {}, Distinct(before, count), before});
  }
  return trials;
}

bool RunEveryCollective(Client& client) {
  const int rank = client.options().rank;
  for (const int64_t count : {0, 1, 33, 100, 1025, 5000, 30011}) {
    std::deque<Trial> trials = TrialsOf(rank, client.options().world_size, count);
    std::vector<Handle> handles;
    for (Trial& trial : trials) {
      trial.output.assign(trial.expected_output.size(), -1);
      CollectiveRequest request{
          trial.collective, {TensorOf(trial.input)}, {TensorOf(trial.output)}};
      request.root = trial.root;
      request.waited = count == 1025;
      handles.push_back(client.Submit(std::move(request)));
    }
    for (size_t i = 0; i < trials.size(); ++i) {
      const Trial& trial = trials[i];
      EXPECT_EQ(handles[i].Wait(), absl::OkStatus());
      EXPECT_TRUE(trial.input == trial.expected_input && trial.output == trial.expected_output)
          << NameOf(trial.collective) << " of " << count << " on rank " << rank;
    }
  }
  return true;
}

std::vector<ClusterShape> ShapesFor(int ranks, int hosts) {
  std::vector<ClusterShape> shapes;
  for (const char* strategy : {"none", "size", "count", "time", "adaptive"}) {
    const ClusterShape base{.ranks = ranks, .hosts = hosts, .strategy = strategy};
    const auto add = [&](int workers, int streams, bool tcp, bool lend) {
      ClusterShape& shape = shapes.emplace_back(base);
      std::tie(shape.workers, shape.streams, shape.tcp, shape.lend) = {workers, streams, tcp, lend};
    };
    add(ranks, 2, /*tcp=*/false, /*lend=*/true);
    add(2, 1, /*tcp=*/false, /*lend=*/false);
    add(3, 1, /*tcp=*/true, /*lend=*/shapes.size() % 2 == 0);
  }
  shapes.back().delays = true;
  shapes[3].chunk_bytes = 128 << 10;
  return shapes;
}

class CollectivesTest : public testing::TestWithParam<std::tuple<int, int>> {};

TEST_P(CollectivesTest, EveryOneGivesItsClosedFormAtEveryLength) {
  for (const ClusterShape& shape : std::apply(ShapesFor, GetParam())) {
    SCOPED_TRACE(shape.strategy);
    TestCluster(shape).Run(RunEveryCollective);
  }
}

TEST_P(CollectivesTest, BitsDoNotDependOnStrategyWorkersOrTransport) {
  const auto reduce = [](Client& client) {
    std::deque<Floats> tensors;
    std::vector<Handle> handles;
    for (const int64_t count : {7, 100, 300, 300, 2000, 5000, 400001}) {
      for (const DType type : {DType::kFloat32, DType::kBFloat16}) {
        Tensor tensor = TensorOf(tensors.emplace_back(Noise(count, 1 + client.options().rank)));
        // Half of each float's bits would make NaNs.
        for (int64_t i = 0; type != DType::kFloat32 && i < count; ++i) {
          std::memcpy(tensor.data + 2 * i, tensor.data + 4 * i + 2, 2);
        }
        tensor.spec.dtype = type;
        handles.push_back(client.Submit({kAllReduce, {tensor}, {}, Reduction::kAvg}));
      }
    }
    for (const Handle& handle : handles) Must(handle.Wait());
    std::string bits;
    for (const Floats& each : tensors) {
      bits.append(reinterpret_cast<const char*>(each.data()), each.size() * sizeof(float));
    }
    return bits;
  };
  std::string first;
  for (const ClusterShape& shape : std::apply(ShapesFor, GetParam())) {
    const std::string bits = TestCluster(shape).Run(reduce)[0];
    if (first.empty()) first = bits;
    EXPECT_TRUE(bits == first) << shape.strategy << ", workers " << shape.workers;
  }
}

INSTANTIATE_TEST_SUITE_P(RanksAndHosts, CollectivesTest,
                         testing::Values(std::tuple(1, 1), std::tuple(2, 1), std::tuple(3, 1),
                                         std::tuple(4, 1), std::tuple(7, 1), std::tuple(4, 2),
                                         std::tuple(7, 3)));

TEST(Collectives, AMismatchTouchesNothingAndTheNextOperationWorks) {
  TestCluster({.ranks = 2, .workers = 2}).Run([](Client& client) {
    Floats same(200000, 1);
    Floats other(200001, 1);
    Must(client.Submit({kAllReduce, {TensorOf(same)}}).Wait());
    EXPECT_THAT(
        client.Submit({kAllReduce, {TensorOf(client.options().rank == 0 ? same : other)}}).Wait(),
        FailsWith(absl::StatusCode::kInvalidArgument,
                  "all_reduce: rank 0 sent float32[200000] but rank 1 sent float32[200001]"));
    Must(client.Submit({kAllReduce, {TensorOf(same)}}).Wait());
    EXPECT_TRUE(same == Floats(200000, 4) && other == Floats(200001, 1));
    return true;
  });
}

TEST(Collectives, ThoseOnOneTensorRunInOrderWhateverTheirPriorities) {
  TestCluster({.ranks = 2, .workers = 2, .lend = true}).Run([](Client& client) {
    Floats values(50000, static_cast<float>(client.options().rank));
    Floats all(100000);
    client.Submit({.collective = kAllReduce, .inputs = {TensorOf(values)}, .priority = 3});
    client.Submit({.collective = kAllReduce, .inputs = {TensorOf(values)}, .priority = 2});
    client.Submit({.collective = kAllGather,
                   .inputs = {TensorOf(values)},
                   .outputs = {TensorOf(all)},
                   .priority = 1});
    client.Submit({kAllReduce, {TensorOf(values)}});
    Must(client.Drain().Wait());
    EXPECT_TRUE(all == Floats(100000, 2) && values == Floats(50000, 4));
    return true;
  });
}

TEST(Collectives, ARankThatLeavesAtOnceHasStillDoneItsPart) {
  for (int trial = 0; trial < 20; ++trial) {
    TestCluster({.ranks = 3, .workers = 2, .tcp = trial % 2 == 0, .delays = true})
        .Run([](Client& client) {
          Floats values = Distinct(client.options().rank, 40000);
          EXPECT_EQ(client.Submit({kBroadcast, {TensorOf(values)}}).Wait(), absl::OkStatus());
          EXPECT_TRUE(values == Distinct(0, 40000));
          return true;
        });
  }
}

}  // namespace
}  // namespace gradweld
