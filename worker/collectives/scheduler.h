#pragma once

#include <optional>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "common/collective/topology.h"
#include "worker/collectives/pending.h"

namespace gradweld {

// Decides what runs next: the lowest priority number, then the oldest. Ranks are given only enough
// to keep their Links full, so what is queued here can still be overtaken. Not thread-safe.
class Scheduler {
 public:
  // Operations of one group, or one slice of a long operation, or one that runs inline.
  struct Batch {
    uint64_t order = 0;  // 0 if it runs inline.
    std::vector<Pending*> operations;
    int64_t slice = 0;
    int64_t slices = 1;
  };
  struct Measurement {
    int64_t bytes = 0;
    int64_t operations = 0;
    absl::Duration time;
  };

  explicit Scheduler(const Topology& topology)
      : slice_bytes_(topology.slice_bytes()), loads_(topology.ranks()) {}

  void Add(Pending* operation);
  // Nothing if there is nothing to do, or the ranks have enough.
  std::optional<Batch> Next(absl::Time now);
  // Tells that a rank has finished an order. Returns the order's figures if it was the last to.
  std::optional<Measurement> Finished(int rank, uint64_t order, absl::Time now);

  // That of the next transfer, if one is queued.
  std::optional<int32_t> NextPriority() const;
  // Whether the rank has an order to finish, or a part in an operation that is queued.
  bool Involves(int rank) const;

 private:
  struct Entry {
    Pending* operation = nullptr;
    int64_t next_slice = 0;
  };
  struct Load {
    int64_t orders = 0;
    int64_t bytes = 0;
  };
  struct Running {
    Measurement size;
    absl::Time started;
    size_t unfinished_ranks = 0;
  };

  bool HasRoom(const Pending& operation) const;

  const int64_t slice_bytes_;
  absl::btree_map<std::pair<int32_t, uint64_t>, Entry> queue_;  // By priority and arrival.
  uint64_t arrivals_ = 0;
  std::vector<Load> loads_;  // For each rank.
  absl::flat_hash_map<uint64_t, Running> running_;
  uint64_t last_order_ = 0;
  absl::Time last_finish_ = absl::InfinitePast();
};

}  // namespace gradweld
