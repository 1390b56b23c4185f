#include "common/transport/staged_link.h"

#include <deque>
#include <vector>

namespace gradweld {
namespace {

// Leaves out pieces that are already in place.
absl::Status CopyPieces(Device& device, Pieces to, Pieces from, std::vector<CopyRow>& rows) {
  rows.clear();
  for (size_t i = 0; i < to.size(); ++i) {
    if (to[i].data() != from[i].data()) {
      rows.push_back({to[i].data(), from[i].data(), std::ssize(to[i])});
    }
  }
  return rows.empty() ? absl::OkStatus() : device.CopyAll(rows);
}

class StagedLink final : public Link {
 public:
  StagedLink(Link& inner, Device& device, Staging staging)
      : Link(inner.stream(), staging.transport, staging.window),
        inner_(inner),
        device_(device),
        staging_(std::move(staging)) {}

  // Queued copies must not outlive the caller's tensors or the Berths.
  ~StagedLink() override {
    if (lent_ || !outgoing_.empty() || !incoming_.empty()) device_.Synchronize().IgnoreError();
  }

  bool TrySend(Pieces pieces) override {
    Pump();
    views_.assign(pieces.begin(), pieces.end());
    if (!Forward(staging_.berths->TryReserve(views_))) return false;
    const std::optional<Ticket> filled = Queued(CopyPieces(device_, views_, pieces, rows_));
    if (filled) outgoing_.push_back({*filled, views_});
    return filled.has_value();
  }

  bool TryReceive(Pieces pieces) override {
    views_.assign(pieces.begin(), pieces.end());
    return Take(views_) && Read(CopyPieces(device_, pieces, views_, rows_));
  }

  bool TryBorrow(std::span<Bytes> views) override {
    if (!Take(views)) return false;
    std::byte* const landing = staging_.landing.data();
    if (landing == nullptr) return lent_ = true;
    const absl::Status copied = device_.Copy(landing, views[0].data(), PackedSize(views));
    Pack(views, landing);
    return Read(copied);
  }

  void Release() override {
    if (std::exchange(lent_, false)) Read(absl::OkStatus());
  }

  bool TryFlush() override {
    Pump();
    return Forward(outgoing_.empty() && incoming_.empty());
  }

  int64_t buffer_bytes() const override { return inner_.buffer_bytes() + staging_.buffer_bytes; }

 private:
  struct Outgoing {
    Ticket filled;
    std::vector<Bytes> views;
  };

  bool Forward(bool done) { return done || Fail(inner_.status()); }

  bool Take(std::span<Bytes> views) {
    Pump();
    return Forward(staging_.berths->TryTake(views));
  }

  std::optional<Ticket> Queued(const absl::Status& work) {
    const absl::StatusOr<Ticket> ticket = work.ok() ? device_.Signal() : work;
    if (ticket.ok()) return *ticket;
    device_.Synchronize().IgnoreError();
    Fail(ticket.status());
    return std::nullopt;
  }

  bool Read(const absl::Status& work) {
    const std::optional<Ticket> emptied = Queued(work);
    if (emptied) incoming_.push_back(*emptied);
    return emptied.has_value();
  }

  void Pump() {
    absl::Status failure;
    const auto passed = [&](Ticket ticket) {
      return HasPassed(device_, ticket, stream(), failure);
    };
    while (!outgoing_.empty() && passed(outgoing_.front().filled) &&
           staging_.berths->TryPost(outgoing_.front().views)) {
      outgoing_.pop_front();
      stream().NoteProgress();
    }
    while (!incoming_.empty() && passed(incoming_.front())) {
      staging_.berths->Vacate();
      incoming_.pop_front();
      stream().NoteProgress();
    }
    Fail(failure);
  }

  Link& inner_;
  Device& device_;
  const Staging staging_;
  std::deque<Outgoing> outgoing_;
  std::deque<Ticket> incoming_;
  bool lent_ = false;  // A Berth, to a borrower.
  std::vector<Bytes> views_;
  std::vector<CopyRow> rows_;
};

class SharedQueueLink final : public Link {
 public:
  SharedQueueLink(Link& inner, Device& device)
      : Link(inner.stream(), inner.transport(), inner.window()), inner_(inner), device_(device) {}

  bool TrySend(Pieces pieces) override { return Forward(inner_.TrySend(pieces)); }
  bool TryBorrow(std::span<Bytes> views) override { return Forward(inner_.TryBorrow(views)); }
  void Release() override { inner_.Release(); }

  bool TryReceive(Pieces pieces) override {
    views_.assign(pieces.begin(), pieces.end());
    if (!TryBorrow(views_)) return false;
    const absl::Status copied = CopyPieces(device_, pieces, views_, rows_);
    inner_.Release();
    return copied.ok() || Fail(copied);
  }

 private:
  bool Forward(bool done) { return done || Fail(inner_.status()); }

  Link& inner_;
  Device& device_;
  std::vector<Bytes> views_;
  std::vector<CopyRow> rows_;
};

}  // namespace

bool HasPassed(Device& device, Ticket ticket, Stream& stream, absl::Status& failure) {
  if (device.Passed(ticket)) return true;
  if (stream.arming()) {
    failure.Update(device.Health());
    stream.WakeAt(Stream::Clock::now() + kGpuPollInterval);
  }
  return false;
}

std::unique_ptr<Link> MakeStagedLink(Link& inner, Device& device, Staging staging) {
  return std::make_unique<StagedLink>(inner, device, std::move(staging));
}

std::unique_ptr<Link> MakeSharedQueueLink(Link& inner, Device& device) {
  return std::make_unique<SharedQueueLink>(inner, device);
}

}  // namespace gradweld
