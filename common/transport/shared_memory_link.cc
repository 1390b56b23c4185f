#include "common/transport/shared_memory_link.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace gradweld {
namespace {

// Each end trusts only its own copy of its positions, so a peer that writes nonsense into the
// headers can garble its own bytes but cannot lead this end outside the Segment.
class SharedMemoryLink final : public Link, private Rings {
 public:
  SharedMemoryLink(Stream& stream, Descriptor socket, Segment segment, int side, int64_t window)
      : Link(stream, Transport::kSharedMemory, window),
        doorbell_(stream, std::move(socket)),
        segment_(std::move(segment)),
        out_(side),
        in_(1 - side) {}

  bool TrySend(Pieces pieces) override {
    RingHeader& ring = segment_.header(out_);
    const uint64_t capacity = segment_.capacity();
    while (!sending_.Finish(pieces)) {
      // A writer that sleeps does so until half of the ring is free, not for one piece at a time.
      const uint64_t room = Await(ring.read, written_ - capacity, kCacheLine, ring.wake_writer_at,
                                  written_ - capacity / 2);
      if (room == 0) return false;
      written_ += CopyPieces(sending_, pieces, room, [&](Bytes piece, uint64_t offset) {
        std::memcpy(segment_.At(out_, written_ + offset), piece.data(), piece.size());
      });
      Publish(ring.written, written_, ring.wake_reader_at);
    }
    return true;
  }

  bool TryReceive(Pieces pieces) override {
    while (!receiving_.Finish(pieces)) {
      const uint64_t filled = AwaitData(kCacheLine);
      if (filled == 0) return false;
      held_ = CopyPieces(receiving_, pieces, filled, [&](Bytes piece, uint64_t offset) {
        std::memcpy(piece.data(), segment_.At(in_, read_ + offset), piece.size());
      });
      Release();
    }
    return true;
  }

  bool TryBorrow(std::span<Bytes> views) override {
    const uint64_t size = PackedSize(views);
    if (AwaitData(size) == 0) return false;
    Pack(views, segment_.At(in_, read_));
    held_ = size;
    return true;
  }

  void Release() override { Advance(std::exchange(held_, 0)); }

  void MoveTo(Stream& stream) override {
    Link::MoveTo(stream);
    doorbell_.MoveTo(stream);
  }

  Rings* rings() override { return this; }

  int64_t buffer_bytes() const override { return 2 * segment_.capacity(); }

 private:
  using Word = RingHeader::Word;

  std::optional<int64_t> TryReserve(int64_t size) override {
    RingHeader& ring = segment_.header(out_);
    const uint64_t origin = written_ - capacity();
    const uint64_t needed = reserved_ + size;
    if (Await(ring.read, origin, needed, ring.wake_writer_at, origin + needed) == 0) return {};
    return (written_ + std::exchange(reserved_, needed)) % capacity();
  }

  std::optional<int64_t> TryPeek(int64_t size) override {
    if (AwaitData(peeked_ + size) == 0) return {};
    return (read_ + std::exchange(peeked_, peeked_ + size)) % capacity();
  }

  void Commit(int64_t size) override {
    RingHeader& ring = segment_.header(out_);
    reserved_ -= size;
    Publish(ring.written, written_ += size, ring.wake_reader_at);
  }

  void Consume(int64_t size) override {
    peeked_ -= size;
    Advance(size);
  }

  int64_t capacity() const override { return segment_.capacity(); }
  std::byte* outgoing() const override { return segment_.At(out_, 0); }
  std::byte* incoming() const override { return segment_.At(in_, 0); }

  void Advance(uint64_t size) {
    RingHeader& ring = segment_.header(in_);
    Publish(ring.read, read_ += size, ring.wake_writer_at);
  }

  // Calls `copy(bytes, offset)` for as much as fits `limit`, and returns the ring space used.
  template <class Copy>
  static uint64_t CopyPieces(Cursor& cursor, Pieces pieces, uint64_t limit, Copy copy) {
    uint64_t used = 0;
    for (bool more = true; more && used < limit;) {
      const Bytes rest = cursor.Rest(pieces);
      const Bytes now = rest.first(std::min<uint64_t>(rest.size(), limit - used));
      more = !cursor.Following(pieces).empty();
      copy(now, used);
      cursor.Advance(pieces, now.size());
      used += RoundUp(std::ssize(now), kCacheLine);
    }
    return used;
  }

  uint64_t AwaitData(uint64_t needed) {
    RingHeader& ring = segment_.header(in_);
    return Await(ring.written, read_, needed, ring.wake_reader_at, read_ + needed);
  }

  // Returns how far the peer's `position` is past `origin`, or 0 if that is less than `needed`.
  // Before a sleep, asks the peer for a wake-up when it reaches `wake_position`.
  uint64_t Await(const Word& position, uint64_t origin, uint64_t needed, Word& wake_at,
                 uint64_t wake_position) {
    const auto distance = [&] {
      return std::min<uint64_t>(position.value - origin, segment_.capacity()) / kCacheLine *
             kCacheLine;
    };
    if (const uint64_t ahead = distance(); ahead >= needed) return ahead;
    if (!stream().arming()) return 0;
    wake_at.value = wake_position;
    const absl::Status peer = Listen();
    if (const uint64_t ahead = distance(); ahead >= needed) return ahead;
    if (!peer.ok()) Fail(peer);
    return 0;
  }

  absl::Status Listen() {
    if (doorbell_.watching(Socket::kRead)) return absl::OkStatus();
    std::array<std::byte, 64> rings;
    GW_TRY(doorbell_.Move(Socket::kRead, rings).status());
    doorbell_.Watch(Socket::kRead);
    return absl::OkStatus();
  }

  void Publish(Word& position, uint64_t value, Word& wake_at) {
    position.value = value;
    stream().NoteProgress();
    uint64_t wanted = wake_at.value;
    if (wanted == 0 || value < wanted || !wake_at.value.compare_exchange_strong(wanted, 0)) return;
    std::byte ring{};
    doorbell_.Move(Socket::kWrite, Bytes(&ring, 1)).IgnoreError();  // Listen() reports a lost peer.
  }

  Socket doorbell_;
  const Segment segment_;
  const int out_;
  const int in_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  uint64_t held_ = 0;
  uint64_t reserved_ = 0;
  uint64_t peeked_ = 0;
  Cursor sending_;
  Cursor receiving_;
};

}  // namespace

std::unique_ptr<Link> MakeSharedMemoryLink(Stream& stream, Descriptor socket, Segment segment,
                                           int side, int64_t window) {
  return std::make_unique<SharedMemoryLink>(stream, std::move(socket), std::move(segment), side,
                                            window);
}

}  // namespace gradweld
