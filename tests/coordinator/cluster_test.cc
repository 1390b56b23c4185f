#include "coordinator/jobs/cluster.h"

#include <set>

#include "tests/support.h"

namespace gradweld {
namespace {

using absl::StatusCode;
using Kind = v1::Command;
using testing::HasSubstr;

RouteSpec Parameters(const std::vector<int64_t>& counts, Rule rule = Rule::kAdam) {
  RouteSpec spec{.rule = rule};
  for (const int64_t count : counts) spec.tensors.push_back({.shape = {count}, .moments = 2});
  return spec;
}

// Plays every peer, with a clock of its own.
class ClusterTest : public testing::Test {
 protected:
  PeerId AddWorker(int64_t memory = 1 << 30, const std::string& pool = "") {
    const PeerId peer = cluster_.Connected(now_);
    v1::Report report;
    report.mutable_enroll()->set_name("worker " + std::to_string(peer));
    report.mutable_enroll()->set_streams(2);
    report.mutable_enroll()->set_memory_pool(pool);
    report.mutable_enroll()->set_memory_bytes(memory);
    Say(peer, report);
    return peer;
  }

  PeerId AddRank(int rank, int world_size, const std::string& job = "job") {
    const PeerId peer = cluster_.Connected(now_);
    v1::Report report;
    report.mutable_join()->set_job(job);
    report.mutable_join()->set_rank(rank);
    report.mutable_join()->set_world_size(world_size);
    report.mutable_join()->set_timeout_seconds(100);
    started_[peer] = 0;
    Say(peer, report);
    return peer;
  }

  absl::StatusOr<Route> Seal(PeerId rank, const RouteSpec& spec) {
    v1::Report report;
    *report.mutable_seal() = ToProto(spec);
    Say(rank, report);
    const v1::Sealed sealed = Last(rank, Kind::kSealed).sealed();
    GW_TRY(FromProto(sealed.error()));
    return FromProto(sealed.route());
  }

  void Say(PeerId peer, const v1::Report& report) {
    cluster_.Received(peer, report, now_);
    Deliver();
  }

  void Pass(int seconds) {
    for (int i = 0; i < seconds; ++i) {
      cluster_.Tick(now_ += absl::Seconds(1));
      Deliver();
    }
  }

  void Deliver() {
    for (const auto& [peer, command] : cluster_.TakeLetters()) {
      heard_[{peer, command.kind_case()}] = command;
      v1::Report reply;
      if (command.has_open_job()) reply.mutable_ack()->set_job(command.open_job().job());
      if (command.has_install_route()) {
        reply.mutable_ack()->set_job(command.install_route().job());
        reply.mutable_ack()->set_route(command.install_route().route().id());
        *reply.mutable_ack()->mutable_error() = ToProto(install_outcome_);
      }
      if (command.ping() > 0 && !silent_.contains(peer)) {
        *reply.mutable_worker_heartbeat()->mutable_stats() = stats_[peer];
        if (started_.contains(peer)) reply.mutable_trainer_heartbeat()->set_started(started_[peer]);
      }
      if (reply.kind_case() != v1::Report::KIND_NOT_SET) Say(peer, reply);
    }
  }

  bool Heard(PeerId peer, Kind::KindCase kind) const { return heard_.contains({peer, kind}); }
  const v1::Command& Last(PeerId peer, Kind::KindCase kind) const {
    return heard_.at({peer, kind});
  }
  absl::Status EndOf(PeerId peer) const { return FromProto(Last(peer, Kind::kEnd).end()); }

  Cluster cluster_;
  absl::Time now_;
  std::map<std::pair<PeerId, Kind::KindCase>, v1::Command> heard_;
  std::map<PeerId, uint64_t> started_;
  std::map<PeerId, v1::WorkerStats> stats_;
  std::set<PeerId> silent_;
  absl::Status install_outcome_;
};

TEST_F(ClusterTest, AdmitsRanksOnceAllHaveJoined) {
  AddWorker();
  AddWorker();
  const PeerId first = AddRank(1, 2);
  EXPECT_FALSE(Heard(first, Kind::kAdmission));
  AddRank(0, 2);
  EXPECT_EQ(Last(first, Kind::kAdmission).admission().lanes(1).first(), 2);
}

TEST_F(ClusterTest, AnUnhealthyWorkerFailsItsJobsAndGetsNoMore) {
  const PeerId broken = AddWorker();
  AddWorker();
  const PeerId rank = AddRank(0, 1);
  stats_[broken].set_fault("CUDA failed");
  Pass(1);
  EXPECT_THAT(EndOf(rank), FailsWith(StatusCode::kUnavailable, "is unhealthy (CUDA failed)"));
  EXPECT_EQ(cluster_.Status().workers_size(), 2);
  EXPECT_EQ(Last(AddRank(0, 1), Kind::kAdmission).admission().lanes_size(), 1);
}

TEST_F(ClusterTest, ShardsGoWhereMemoryIsFree) {
  stats_[AddWorker()].set_device_free_bytes(8 << 20);
  AddWorker();
  Pass(1);
  const Route route = Must(Seal(AddRank(0, 1), Parameters({10 << 20})));
  const int64_t on_first = route.shards[0][0].count + route.shards[1][0].count;
  EXPECT_THAT(8 * on_first, testing::AllOf(testing::Gt(6 << 20), testing::Lt(8 << 20)));
}

TEST_F(ClusterTest, ADuplicateRankIsTurnedAwayAndTheJobGoesOn) {
  AddWorker();
  const PeerId first = AddRank(0, 2);
  EXPECT_THAT(EndOf(AddRank(0, 2)), FailsWith(StatusCode::kAlreadyExists, "no room for rank 0"));
  AddRank(1, 2);
  EXPECT_TRUE(Heard(first, Kind::kAdmission));
}

TEST_F(ClusterTest, AJobWaitsBrieflyForItsFirstWorker) {
  const PeerId lonely = AddRank(0, 1);
  Pass(5);
  EXPECT_THAT(EndOf(lonely), FailsWith(StatusCode::kFailedPrecondition, "no workers"));
  const PeerId early = AddRank(0, 1);
  AddWorker();
  Pass(1);
  EXPECT_TRUE(Heard(early, Kind::kAdmission));
}

TEST_F(ClusterTest, RanksShareOneRouteThatGrowsWithoutMoving) {
  AddWorker();
  const PeerId a = AddRank(0, 2);
  const PeerId b = AddRank(1, 2);
  const Route first = Must(Seal(a, Parameters({1 << 20})));
  EXPECT_EQ(Must(Seal(b, Parameters({1 << 20}))).id, first.id);
  const Route grown = Must(Seal(b, Parameters({1 << 20, 1 << 20})));
  EXPECT_EQ(grown.base, first.id);
  for (const int lane : {0, 1}) {
    EXPECT_THAT(grown.shards[lane], testing::ElementsAre(first.shards[lane][0], testing::_));
  }
  EXPECT_EQ(cluster_.Status().jobs(0).state_bytes(), 16 << 20);
}

TEST_F(ClusterTest, RanksWithDifferentParametersAreAllShownBothSides) {
  AddWorker();
  const PeerId a = AddRank(0, 2);
  const PeerId b = AddRank(1, 2);
  Must(Seal(a, Parameters({8, 9})));
  v1::Report report;
  *report.mutable_seal() = ToProto(Parameters({8, 10}));
  Say(b, report);
  for (const PeerId rank : {a, b}) {
    EXPECT_THAT(EndOf(rank),
                FailsWith(StatusCode::kInvalidArgument,
                          "tensor 1 is float32[9] on rank 0 but float32[10] on rank 1"));
  }
}

TEST_F(ClusterTest, MemoryIsRefusedBeforeAnyInstallAndComesBackWhenAJobEnds) {
  const PeerId worker = AddWorker(10 << 20);
  const PeerId first = AddRank(0, 1, "first");
  const PeerId second = AddRank(0, 1, "second");
  EXPECT_TRUE(absl::IsResourceExhausted(Seal(first, Parameters({2 << 20})).status()));
  EXPECT_FALSE(Heard(worker, Kind::kInstallRoute));
  Must(Seal(first, Parameters({1 << 20})));
  EXPECT_THAT(Seal(second, Parameters({1 << 20})).status(),
              FailsWith(StatusCode::kResourceExhausted, "(1.4 MiB) free"));
  cluster_.Disconnected(first);
  EXPECT_TRUE(Seal(second, Parameters({1 << 20})).ok());
}

TEST_F(ClusterTest, AWorkerIsToldWhatItsNeighboursTakeOfTheSameMemory) {
  const PeerId first = AddWorker(1 << 30, "a");
  AddWorker(1 << 30, "a");
  const PeerId alone = AddWorker(1 << 30, "b");
  AddWorker(1 << 30, "a");
  Must(Seal(AddRank(0, 1), Parameters({4 << 20})));
  EXPECT_EQ(Last(first, Kind::kInstallRoute).install_route().neighbours_bytes(), 16 << 20);
  EXPECT_EQ(Last(alone, Kind::kInstallRoute).install_route().neighbours_bytes(), 0);
}

TEST_F(ClusterTest, AFailedInstallIsUndoneAndEarlierStateStays) {
  const PeerId worker = AddWorker();
  const PeerId rank = AddRank(0, 1);
  const Route first = Must(Seal(rank, Parameters({32})));
  install_outcome_ = absl::ResourceExhaustedError("full");
  EXPECT_EQ(Seal(rank, Parameters({32, 64})).status(), install_outcome_);
  EXPECT_NE(Last(worker, Kind::kDropRoute).drop_route().route(), first.id);
  install_outcome_ = absl::OkStatus();
  EXPECT_EQ(Must(Seal(rank, Parameters({32, 96}))).base, first.id);
  EXPECT_EQ(cluster_.Status().jobs(0).state_bytes(), 8 * 128);
}

TEST_F(ClusterTest, ASilentWorkerFailsItsJobsWhenItsLeaseEnds) {
  const PeerId worker = AddWorker();
  const PeerId rank = AddRank(0, 1);
  silent_.insert(worker);
  Pass(7);
  EXPECT_FALSE(Heard(rank, Kind::kEnd));
  Pass(1);
  EXPECT_THAT(EndOf(rank), FailsWith(StatusCode::kUnavailable, "worker 1 stopped answering"));
  EXPECT_EQ(cluster_.Status().workers_size(), 0);
}

TEST_F(ClusterTest, ItsOwnPauseIsNotHeldAgainstItsPeers) {
  AddWorker();
  const PeerId rank = AddRank(0, 1);
  Pass(1);
  now_ += absl::Hours(1);
  Pass(20);
  EXPECT_FALSE(Heard(rank, Kind::kEnd));
}

TEST_F(ClusterTest, ASlowRankIsNamedInAWarningAndThenInTheTimeout) {
  AddWorker();
  const PeerId waiting = AddRank(0, 3);
  started_[waiting] = started_[AddRank(1, 3)] = 4;
  started_[AddRank(2, 3)] = 3;
  Pass(35);
  EXPECT_THAT(Last(waiting, Kind::kWarning).warning(), HasSubstr("waited 30s for rank 2"));
  EXPECT_FALSE(Heard(waiting, Kind::kEnd));
  Pass(70);
  EXPECT_THAT(EndOf(waiting), FailsWith(StatusCode::kDeadlineExceeded, "1m40s for rank 2"));
}

TEST_F(ClusterTest, RanksThatAreIdleTogetherNeverTimeOut) {
  AddWorker();
  const PeerId rank = AddRank(0, 2);
  started_[rank] = started_[AddRank(1, 2)] = 4;
  Pass(500);
  EXPECT_FALSE(Heard(rank, Kind::kWarning) || Heard(rank, Kind::kEnd));
}

TEST_F(ClusterTest, ARankThatHasLeftMayGoButOneThatHasNotFailsTheJob) {
  const PeerId worker = AddWorker();
  const std::vector<PeerId> ranks = {AddRank(0, 3), AddRank(1, 3), AddRank(2, 3)};
  v1::Report leave;
  leave.mutable_leave();
  Say(ranks[2], leave);
  cluster_.Disconnected(ranks[2]);
  Pass(20);
  EXPECT_FALSE(Heard(ranks[0], Kind::kEnd));
  cluster_.Disconnected(ranks[1]);
  Deliver();
  EXPECT_THAT(EndOf(ranks[0]), FailsWith(StatusCode::kUnavailable, "rank 1 exited or was killed"));
  EXPECT_TRUE(Heard(worker, Kind::kCloseJob));
}

}  // namespace
}  // namespace gradweld
