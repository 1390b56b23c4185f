#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace gradweld {

// Where a job's ranks and workers are. The coordinator gives the same one to all of them, so each
// builds the same Route for a collective.
struct Topology {
  static constexpr int64_t kLeastChunkBytes = 256;
  static constexpr int64_t kMostChunkBytes = 4 << 20;

  struct Worker {
    int host = -1;  // -1 for a host that has no rank.
    int rank = -1;  // The rank in whose process it runs, or -1.
    int first_lane = 0;
    int lanes = 1;
  };

  int ranks() const { return static_cast<int>(host_of_rank.size()); }
  int lanes() const { return workers.back().first_lane + workers.back().lanes; }
  // A longer operation runs as slices of about this size, and a more urgent one can get in between.
  int64_t slice_bytes() const {
    return std::min<int64_t>(chunk_bytes * std::max(64, 8 * lanes()), 64 << 20);
  }

  std::vector<int> host_of_rank;  // Hosts are numbered in the order of their first ranks.
  std::vector<Worker> workers;
  int64_t chunk_bytes = 128 << 10;  // The most that crosses a Link at a time.
  bool on_gpus = false;             // The workers are GPU daemons, and reduce there.
};

}  // namespace gradweld
