#pragma once

#include <atomic>
#include <vector>

#include "client/collectives/layout.h"
#include "client/completion.h"
#include "common/collective/control.h"

namespace gradweld {

class Courier;

// One submitted collective, as its Handle and the Tasks that carry it out share it.
struct CollectiveOperation final : Completion {
  void Urge(bool helping) override;
  void Polled() override;

  Courier* courier = nullptr;
  Submission submission;  // Its signature and inputs are given up when it goes to the lead.
  Collective collective = Collective::kBarrier;
  Layout layout;
  Marker marker;        // For tensors on a GPU: whether they are ready.
  bool drains = false;  // It only waits for this rank's earlier collectives.
  std::atomic<bool> urged = false;
  std::atomic<Stream::Clock::time_point> first_poll{};
  int source = 0;

  // For the Courier's Stream alone.
  std::string line;  // Operations of one line go to the lead in order.
  int blockers = 0;
  std::vector<CollectiveOperation*> dependents;
  bool sent = false;
  std::optional<Stream::Clock::time_point> held_since;  // While a caller waits for it.
  int64_t attached_bytes = 0;
  int64_t finished_slices = 0;
};

}  // namespace gradweld
