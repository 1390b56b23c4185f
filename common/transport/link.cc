#include "common/transport/link.h"

#include <algorithm>

namespace gradweld {

int64_t PackedSize(Pieces pieces) {
  int64_t size = 0;
  for (const Bytes piece : pieces) size += RoundUp(std::ssize(piece), kCacheLine);
  return size;
}

void Pack(std::span<Bytes> views, std::byte* base) {
  for (Bytes& view : views) {
    view = {base, view.size()};
    base += RoundUp(std::ssize(view), kCacheLine);
  }
}

void Cursor::Advance(Pieces pieces, size_t bytes) {
  offset_ += bytes;
  for (; piece_ < pieces.size() && offset_ >= pieces[piece_].size(); ++piece_) {
    offset_ -= pieces[piece_].size();
  }
}

bool Cursor::Finish(Pieces pieces) {
  if (piece_ < pieces.size()) return false;
  *this = {};
  return true;
}

Task Send(Link& link, Pieces pieces) {
  bool sent = false;
  co_await Until([&] { return (sent = link.TrySend(pieces)) || !link.status().ok(); });
  co_return sent ? absl::OkStatus() : link.status();
}

Task Receive(Link& link, Pieces pieces) {
  bool received = false;
  co_await Until([&] { return (received = link.TryReceive(pieces)) || !link.status().ok(); });
  co_return received ? absl::OkStatus() : link.status();
}

Task Flush(Link& link) {
  bool flushed = false;
  co_await Until([&] { return (flushed = link.TryFlush()) || !link.status().ok(); });
  co_return flushed ? absl::OkStatus() : link.status();
}

Task Send(Link& link, Bytes piece) { co_return co_await Send(link, Pieces(&piece, 1)); }
Task Receive(Link& link, Bytes piece) { co_return co_await Receive(link, Pieces(&piece, 1)); }

}  // namespace gradweld
