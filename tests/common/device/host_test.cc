#include "common/device/host.h"

#include <sched.h>

#include <thread>

#include "tests/support.h"

namespace gradweld {
namespace {

TEST(Host, TakesTheTightestQuotaOfAGroupAndItsAncestors) {
  const TemporaryFolder root;
  root.Write("proc/self/cgroup", "0::/pod/container\n");
  root.Write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  root.Write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(HostCpus(root.path()).quota, 1.5);
  EXPECT_EQ(HostCpus(root.path()).Cores(), 1);
}

TEST(Host, ReadsVersionOneQuotas) {
  const TemporaryFolder root;
  root.Write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/job\n");
  root.Write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(HostCpus(root.path()).quota, std::nullopt);
  root.Write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(HostCpus(root.path()).quota, 3);
}

TEST(Host, FollowsAffinity) {
  const int last = HostCpus().affinity.back();
  std::thread([&] {
    cpu_set_t set{};
    CPU_SET(last, &set);
    ASSERT_EQ(sched_setaffinity(0, sizeof set, &set), 0);
    EXPECT_EQ(HostCpus().affinity, std::vector{last});
  }).join();
}

TEST(Host, AMemoryLimitCapsTotalAndFree) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 800 kB\n");
  EXPECT_EQ(HostMemory(root.path()).free, 800 * 1024);
  root.Write("proc/self/cgroup", "0::/\n");
  root.Write("sys/fs/cgroup/memory.max", "500000\n");
  root.Write("sys/fs/cgroup/memory.stat", "anon 100000\nfile 399999\n");
  EXPECT_EQ(HostMemory(root.path()).total, 500000);
  EXPECT_EQ(HostMemory(root.path()).free, 400000);
}

}  // namespace
}  // namespace gradweld
