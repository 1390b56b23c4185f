#pragma once

#include <memory>

#include "common/device/device.h"
#include "common/transport/link.h"

namespace gradweld {

// The places where transfers lie while a GPU fills or empties them, several in each direction.
// A transfer's pieces are laid out as by Pack(). The Try methods are like a Link's.
class Berths {
 public:
  virtual ~Berths() = default;

  // Points `views`, which hold only sizes, at a place for the next outgoing transfer.
  virtual bool TryReserve(std::span<Bytes> views) = 0;
  // Sends the oldest of those, which has been filled.
  virtual bool TryPost(Pieces views) = 0;
  // Points `views` at the next incoming transfer. The caller queues its reads at once.
  virtual bool TryTake(std::span<Bytes> views) = 0;
  // Gives up the oldest of those, which has been read.
  virtual void Vacate() = 0;
};

// How many windows of pinned memory SlotBerths needs. Three are for outgoing transfers: a lane that
// borrows them updates one while the GPU takes another back and fills the third.
inline constexpr int kSlots = 5;

// Berths that only this end sees.
std::unique_ptr<Berths> SlotBerths(Link& link, Buffer pinned);

// Berths that both ends see, so nothing is copied between them. They are at `scale` times their
// offset in the rings, from `outgoing` and `incoming`.
std::unique_ptr<Berths> RingBerths(Rings& rings, Buffer outgoing, Buffer incoming, int64_t scale);

}  // namespace gradweld
