#pragma once

#include <span>
#include <vector>

#include "common/core/protocol.h"
#include "worker/engine/kept_sums.h"
#include "worker/engine/rank_links.h"
#include "worker/engine/workbench.h"

namespace gradweld {

// One lane's run of an agreed optimizer step, shipment or measurement. For each chunk of each
// phase it borrows the ranks' bytes, calls a kernel on them, and sends the result on while that is
// still in the cache.
class Execution {
 public:
  Execution(Workbench& bench, RankLinks& links, const LaneRoute& route,
            std::span<const Proposal> proposals, const Verdict& verdict);

  Task Run();

 private:
  Task RunPhase(Phase phase);
  Task ExchangeSquares();
  Task Announce();
  Task Conclude();
  // The lender hears last, since its caller may be running this Stream and stops when it has.
  Task TellAll(const std::string& message);

  // Lists the pieces that each rank is about to send.
  void Expect(const Phase& phase, const std::vector<Part>& parts);
  // Finds the terms and the values among the pieces that came.
  void Sort(const Phase& phase, const std::vector<Part>& parts);
  absl::Status Compute(const Phase& phase, const std::vector<Part>& parts);

  absl::Status Sum(SumTable::Output output, const std::vector<Part>& parts);
  absl::Status Decide();
  absl::Status Update(const std::vector<Part>& parts);

  bool Contributes(int rank, int tensor) const { return proposals_[rank].present[tensor] != 0; }
  DType TypeOf(const Part& part) const { return route_.spec().tensors[part.tensor].dtype; }

  Workbench& bench_;
  RankLinks& links_;
  const LaneRoute& route_;
  const std::span<const Proposal> proposals_;
  const Proposal& agreed_;
  const Verdict& verdict_;
  const bool keeps_sum_;
  // One rank's gradients need no sum, and go to the update kernel as they are.
  const bool direct_;
  LocalHandles local_;
  KeptSums shipped_;

  // For the current chunk.
  std::vector<std::vector<Bytes>> views_;  // For each rank.
  std::vector<Bytes> results_;             // For each part.
  SumTable sums_;
  std::vector<UpdateRow> updates_;
};

}  // namespace gradweld
