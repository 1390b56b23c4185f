#include "common/transport/berths.h"

#include <deque>

namespace gradweld {
namespace {

class Slots final : public Berths {
 public:
  Slots(Link& link, Buffer pinned) : link_(link), pinned_(std::move(pinned)) {}

  bool TryReserve(std::span<Bytes> views) override {
    if (reserved_ - posted_ == kOutgoing) return false;
    Pack(views, Slot(reserved_++ % kOutgoing));
    return true;
  }

  bool TryPost(Pieces views) override {
    if (!link_.TrySend(views)) return false;
    ++posted_;
    return true;
  }

  bool TryTake(std::span<Bytes> views) override {
    if (link_.lends()) {
      if (!link_.TryBorrow(views)) return false;
      // The lane has written its results over an outgoing slot. The GPU's queue reads that before
      // it fills it again.
      if (pinned_.Contains(views[0].data())) {
        link_.Release();
        taken_.push_back(0);
        return true;
      }
    }
    if (filled_ - vacated_ == kIncoming) return false;
    Pack(views, Slot(kOutgoing + filled_ % kIncoming));
    if (!link_.TryReceive(views)) return false;
    ++filled_;
    taken_.push_back(1);
    return true;
  }

  void Vacate() override {
    vacated_ += taken_.front();
    taken_.pop_front();
  }

 private:
  static constexpr int kIncoming = 2;
  static constexpr int kOutgoing = kSlots - kIncoming;

  std::byte* Slot(int64_t number) const { return pinned_.data() + number * link_.window(); }

  Link& link_;
  const Buffer pinned_;
  int64_t reserved_ = 0;
  int64_t posted_ = 0;
  int64_t filled_ = 0;
  int64_t vacated_ = 0;
  std::deque<int> taken_;  // How many incoming slots each transfer holds.
};

class InRings final : public Berths {
 public:
  InRings(Rings& rings, Buffer outgoing, Buffer incoming, int64_t scale)
      : rings_(rings),
        outgoing_(std::move(outgoing)),
        incoming_(std::move(incoming)),
        scale_(scale) {}

  bool TryReserve(std::span<Bytes> views) override {
    const std::optional<int64_t> offset = rings_.TryReserve(SizeInRing(views));
    if (offset) Pack(views, outgoing_.data() + *offset * scale_);
    return offset.has_value();
  }

  bool TryPost(Pieces views) override {
    rings_.Commit(SizeInRing(views));
    return true;
  }

  bool TryTake(std::span<Bytes> views) override {
    const std::optional<int64_t> offset = rings_.TryPeek(SizeInRing(views));
    if (!offset) return false;
    Pack(views, incoming_.data() + *offset * scale_);
    taken_.push_back(SizeInRing(views));
    return true;
  }

  void Vacate() override {
    rings_.Consume(taken_.front());
    taken_.pop_front();
  }

 private:
  int64_t SizeInRing(Pieces views) const {
    return RoundUp(PackedSize(views), kCacheLine * scale_) / scale_;
  }

  Rings& rings_;
  const Buffer outgoing_;
  const Buffer incoming_;
  const int64_t scale_;
  std::deque<int64_t> taken_;
};

}  // namespace

std::unique_ptr<Berths> SlotBerths(Link& link, Buffer pinned) {
  return std::make_unique<Slots>(link, std::move(pinned));
}

std::unique_ptr<Berths> RingBerths(Rings& rings, Buffer outgoing, Buffer incoming, int64_t scale) {
  return std::make_unique<InRings>(rings, std::move(outgoing), std::move(incoming), scale);
}

}  // namespace gradweld
