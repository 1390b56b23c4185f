#include "common/transport/tcp_link.h"

#include "common/device/device.h"

namespace gradweld {
namespace {

class TcpLink final : public Link {
 public:
  TcpLink(Stream& stream, Descriptor socket, int64_t window)
      : Link(stream, Transport::kTcp, window), socket_(stream, std::move(socket)) {}

  bool TrySend(Pieces pieces) override { return Pump(Socket::kWrite, sending_, pieces); }
  bool TryReceive(Pieces pieces) override { return Pump(Socket::kRead, receiving_, pieces); }

  bool TryBorrow(std::span<Bytes> views) override {
    if (landing_.size() == 0) {
      absl::StatusOr<Buffer> landing = AllocateHost(window());
      if (!landing.ok()) return Fail(landing.status());
      landing_ = *std::move(landing);
    }
    Pack(views, landing_.data());
    return TryReceive(views);
  }

  void MoveTo(Stream& stream) override {
    Link::MoveTo(stream);
    socket_.MoveTo(stream);
  }

  void Release() override {}
  int64_t buffer_bytes() const override { return window(); }

 private:
  bool Pump(Socket::Direction direction, Cursor& cursor, Pieces pieces) {
    while (!cursor.Finish(pieces)) {
      const absl::StatusOr<size_t> moved =
          socket_.Move(direction, cursor.Rest(pieces), cursor.Following(pieces));
      if (!moved.ok()) return Fail(moved.status());
      if (*moved == 0) {
        if (stream().arming()) socket_.Watch(direction);
        return false;
      }
      cursor.Advance(pieces, *moved);
      stream().NoteProgress();
    }
    return true;
  }

  Socket socket_;
  Cursor sending_;
  Cursor receiving_;
  Buffer landing_;
};

}  // namespace

std::unique_ptr<Link> MakeTcpLink(Stream& stream, Descriptor socket, int64_t window) {
  return std::make_unique<TcpLink>(stream, std::move(socket), window);
}

}  // namespace gradweld
