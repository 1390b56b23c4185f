#include "common/device/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace gradweld {
namespace {

namespace fs = std::filesystem;

// The number that stands `skip` words after the word `label`, or after the start of the file.
// Nothing if the file is missing or says "max".
std::optional<int64_t> ReadNumber(const fs::path& file, const std::string& label = "",
                                  int skip = 0) {
  std::ifstream in(file);
  std::string word;
  while (word != label && in >> word) {
  }
  for (int i = 0; i <= skip; ++i) in >> word;
  int64_t number = 0;
  if (!in || !absl::SimpleAtoi(word, &number)) return std::nullopt;
  return number;
}

// The folders of this process's control groups and their ancestors, whose limits all apply.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::find(controllers, controller) == controllers.end()) continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

std::optional<int64_t> Either(std::optional<int64_t> version2, std::optional<int64_t> version1) {
  return version2 ? version2 : version1;
}

std::string NamespaceIdentity(const std::string& kind) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return HostName() + "/" + boot + "/" +
         fs::read_symlink("/proc/self/ns/" + kind, ignored).string();
}

}  // namespace

int CpuAllowance::Cores() const {
  const auto processors = static_cast<double>(affinity.size());
  return std::max(1,
                  static_cast<int>(std::floor(std::min(processors, quota.value_or(processors)))));
}

CpuAllowance HostCpus(const fs::path& root) {
  CpuAllowance cpus;
  std::array<cpu_set_t, 8> sets{};
  sched_getaffinity(0, sizeof sets, sets.data());
  for (int cpu = 0; cpu < CPU_SETSIZE * std::ssize(sets); ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets.data())) cpus.affinity.push_back(cpu);
  }
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    const auto quota =
        Either(ReadNumber(group / "cpu.max"), ReadNumber(group / "cpu.cfs_quota_us"));
    const auto period =
        Either(ReadNumber(group / "cpu.max", "", 1), ReadNumber(group / "cpu.cfs_period_us"));
    if (!quota || !period || *quota <= 0 || *period <= 0) continue;
    const double share = static_cast<double>(*quota) / static_cast<double>(*period);
    cpus.quota = std::min(share, cpus.quota.value_or(share));
  }
  return cpus;
}

MemoryInfo HostMemory(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  MemoryInfo memory{.total = ReadNumber(meminfo, "MemTotal:").value_or(0) * 1024,
                    .free = ReadNumber(meminfo, "MemAvailable:").value_or(0) * 1024};
  for (const fs::path& group : ControlGroups(root, "memory")) {
    const auto limit =
        Either(ReadNumber(group / "memory.max"), ReadNumber(group / "memory.limit_in_bytes"));
    if (!limit) continue;
    // The page cache gives way, so only anonymous memory counts as used.
    const fs::path stat = group / "memory.stat";
    const int64_t used =
        Either(ReadNumber(stat, "anon"), ReadNumber(stat, "total_rss")).value_or(0);
    memory.total = std::min(memory.total, *limit);
    memory.free = std::clamp<int64_t>(*limit - used, 0, memory.free);
  }
  return memory;
}

void MoveToProcessor(int processor) {
  std::array<cpu_set_t, 8> allowed{};
  std::array<cpu_set_t, 8> one{};
  if (sched_getcpu() == processor || sched_getaffinity(0, sizeof allowed, allowed.data()) != 0 ||
      !CPU_ISSET_S(processor, sizeof allowed, allowed.data())) {
    return;
  }
  CPU_SET_S(processor, sizeof one, one.data());
  sched_setaffinity(0, sizeof one, one.data());
  sched_setaffinity(0, sizeof allowed, allowed.data());
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string HostIdentity() { return NamespaceIdentity("net"); }

std::string MemoryIdentity() {
  std::string identity = NamespaceIdentity("cgroup");
  for (const fs::path& group : ControlGroups("/", "memory")) identity += group.filename();
  return identity;
}

}  // namespace gradweld
