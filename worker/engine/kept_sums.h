#pragma once

#include <vector>

#include "worker/engine/workbench.h"

namespace gradweld {

// The gradients that a lane holds from the time they are shipped to their step. `passes` says, for
// each tensor, how many shipments are in its sum.
//
// One rank's first shipment of a 16-bit gradient is no sum yet. A CPU leaves it as it came, in the
// upper half of the sum's memory, which spares the update a ninth of its reading.
class KeptSums {
 public:
  KeptSums(Workbench& bench, const LaneRoute& route, const std::vector<uint8_t>& passes, int ranks)
      : bench_(bench),
        route_(route),
        passes_(passes),
        narrows_(ranks == 1 && bench.device().id().kind == DeviceId::kCpu) {}

  struct Place {
    std::byte* data;
    DType type;
  };
  // Where a part is, once it has been shipped.
  Place Find(const Part& part) const { return Find(part, passes_[part.tensor]); }

  // Adds one chunk of a shipment. `shipment` has the ranks' terms for each part. The ledger gains
  // the squares of parts that had no sum.
  absl::Status Add(const std::vector<Part>& parts, const SumTable& shipment);
  // The ledger gains the squares of the sums.
  absl::Status Measure(const std::vector<Part>& parts);

 private:
  Place Find(const Part& part, int passes) const;
  absl::Status AddAgain(const Part& part, const SumTable& one);

  Workbench& bench_;
  const LaneRoute& route_;
  const std::vector<uint8_t>& passes_;
  const bool narrows_;
};

}  // namespace gradweld
