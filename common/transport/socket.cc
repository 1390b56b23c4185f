#include "common/transport/socket.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>

namespace gradweld {

namespace asio = boost::asio;

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

struct Socket::State {
  State(asio::io_context& io, Descriptor connected) : socket(io) {
    boost::system::error_code error;  // A socket that could not be adopted fails its first Move.
    socket.assign({AF_UNSPEC, 0}, connected.get(), error);
    if (!error) connected.Release();
    socket.non_blocking(true, error);
  }

  asio::generic::stream_protocol::socket socket;
  // Shared with handlers, which may run after the Socket is gone.
  std::shared_ptr<std::array<std::atomic<bool>, 2>> watching =
      std::make_shared<std::array<std::atomic<bool>, 2>>();
};

Socket::Socket(Stream& stream, Descriptor connected)
    : state_(std::make_unique<State>(stream.io(), std::move(connected))) {}

void Socket::MoveTo(Stream& stream) {
  boost::system::error_code ignored;
  state_ = std::make_unique<State>(stream.io(), Descriptor(state_->socket.release(ignored)));
}

// A forked child may hold a copy of the descriptor, in which case closing ours would neither tell
// the peer nor take it out of the event loop.
Socket::~Socket() {
  boost::system::error_code ignored;
  state_->socket.shutdown(asio::socket_base::shutdown_send, ignored);
  const Descriptor closing(state_->socket.release(ignored));
}

absl::StatusOr<size_t> Socket::Move(Direction direction, Bytes first, Pieces rest) {
  std::array<asio::mutable_buffer, 64> storage;
  storage[0] = {first.data(), first.size()};
  const size_t count = std::min(rest.size() + 1, storage.size());
  for (size_t i = 1; i < count; ++i) storage[i] = {rest[i - 1].data(), rest[i - 1].size()};
  const std::span<asio::mutable_buffer> buffers(storage.data(), count);

  boost::system::error_code error;
  const size_t moved = direction == kRead ? state_->socket.read_some(buffers, error)
                                          : state_->socket.write_some(buffers, error);
  if (!error || error == asio::error::would_block) return moved;
  if (error == asio::error::eof) return PeerClosed();
  return absl::UnavailableError(error.message());
}

void Socket::Watch(Direction direction) {
  if ((*state_->watching)[direction].exchange(true)) return;
  state_->socket.async_wait(
      direction == kRead ? asio::socket_base::wait_read : asio::socket_base::wait_write,
      [watching = state_->watching, direction](const boost::system::error_code&) {
        (*watching)[direction] = false;
      });
}

bool Socket::watching(Direction direction) const { return (*state_->watching)[direction]; }

}  // namespace gradweld
