#pragma once

// What this process may use of its host.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/device/device.h"

namespace gradweld {

struct CpuAllowance {
  std::vector<int> affinity;    // The processors that it may run on, in order.
  std::optional<double> quota;  // Its control group's limit, in processors.

  // How many threads it can keep busy.
  int Cores() const;
};

// These read /proc and /sys under `root`, and honour control groups of both versions.
CpuAllowance HostCpus(const std::filesystem::path& root = "/");
MemoryInfo HostMemory(const std::filesystem::path& root = "/");

// Moves the calling thread to a processor, if it may use that one, and leaves its affinity as it
// was.
void MoveToProcessor(int processor);

std::string HostName();

// Equal for processes that can reach each other on loopback.
std::string HostIdentity();

// Equal for processes in one control group of one host.
std::string MemoryIdentity();

}  // namespace gradweld
