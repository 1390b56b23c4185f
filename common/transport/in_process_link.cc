#include "common/transport/in_process_link.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace gradweld {
namespace {

class InProcessLink final : public Link {
 public:
  InProcessLink(Stream& stream, int64_t window) : Link(stream, Transport::kInProcess, window) {}

  ~InProcessLink() override {
    if (peer_ == nullptr) return;
    peer_->peer_ = nullptr;
    peer_->Fail(PeerClosed());
    stream().Wake();
  }

  void Connect(InProcessLink* peer) { peer_ = peer; }

  bool TrySend(Pieces pieces) override {
    if (state_ == kTaken) {
      state_ = kIdle;
      return true;
    }
    if (state_ == kIdle && peer_ != nullptr) {
      offer_.assign(pieces.begin(), pieces.end());
      state_ = kOffered;
      stream().NoteProgress();
    }
    return false;
  }

  bool TryReceive(Pieces pieces) override {
    if (!Offered(pieces)) return false;
    for (size_t i = 0; i < pieces.size(); ++i) {
      const std::byte* from = peer_->offer_[i].data();
      if (from != pieces[i].data()) std::memcpy(pieces[i].data(), from, pieces[i].size());
    }
    Release();
    return true;
  }

  bool TryBorrow(std::span<Bytes> views) override {
    if (!Offered(views)) return false;
    std::ranges::copy(peer_->offer_, views.begin());
    return true;
  }

  void Release() override {
    if (peer_ != nullptr) peer_->state_ = kTaken;
    stream().NoteProgress();
  }

 private:
  bool Offered(Pieces expected) {
    if (peer_ == nullptr || peer_->state_ != kOffered) return false;
    return std::ranges::equal(peer_->offer_, expected, {}, &Bytes::size, &Bytes::size) ||
           Fail(absl::InternalError("the two ends of a link disagree on a transfer"));
  }

  InProcessLink* peer_ = nullptr;
  enum : uint8_t { kIdle, kOffered, kTaken } state_ = kIdle;
  std::vector<Bytes> offer_;
};

}  // namespace

std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> MakeInProcessLinks(Stream& stream,
                                                                           int64_t window) {
  auto a = std::make_unique<InProcessLink>(stream, window);
  auto b = std::make_unique<InProcessLink>(stream, window);
  a->Connect(b.get());
  b->Connect(a.get());
  return {std::move(a), std::move(b)};
}

}  // namespace gradweld
