#pragma once

#include <string>
#include <vector>

#include "common/device/host.h"

namespace gradweld {

// Where a rank runs.
struct Whereabouts {
  static Whereabouts Here() { return {HostIdentity(), HostCpus().affinity}; }
  static Whereabouts Parse(const std::string& text);
  std::string ToString() const;

  std::string host;
  std::vector<int> affinity;
};

// What is left to one rank by the others on its host.
struct HostShare {
  int local_ranks = 1;
  int threads = 1;
  bool oversubscribed = false;  // The ranks outnumber the cores.
  // A processor for each thread, which ranks of the same affinity do not get. May be empty.
  std::vector<int> homes;
};

// Divides the cores among ranks that may run on the same ones, and the quota among all on the host.
HostShare ShareOf(const std::vector<Whereabouts>& ranks, int rank, std::optional<double> quota);

}  // namespace gradweld
