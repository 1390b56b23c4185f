#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "common/core/buffer.h"
#include "common/core/status.h"
#include "common/device/stream.h"

namespace gradweld {

enum class Transport : uint8_t { kInProcess, kSharedMemory, kTcp, kCudaIpc };
inline constexpr int kTransports = 4;

constexpr const char* NameOf(Transport transport) {
  if (transport == Transport::kInProcess) return "in_process";
  if (transport == Transport::kCudaIpc) return "cuda_ipc";
  return transport == Transport::kSharedMemory ? "shared_memory" : "tcp";
}

using Pieces = std::span<const Bytes>;

// The two rings of a Link over shared memory, for an end that has several transfers under way.
// Sizes are multiples of a cache line, and each is committed or consumed in the order it was got.
class Rings {
 public:
  virtual ~Rings() = default;

  // These give an offset in the ring, from which `size` bytes are contiguous.
  virtual std::optional<int64_t> TryReserve(int64_t size) = 0;
  virtual std::optional<int64_t> TryPeek(int64_t size) = 0;
  virtual void Commit(int64_t size) = 0;
  virtual void Consume(int64_t size) = 0;

  virtual int64_t capacity() const = 0;
  virtual std::byte* outgoing() const = 0;
  virtual std::byte* incoming() const = 0;
};

// One end of an ordered, bounded, two-way connection between a rank and a lane.
//
// A transfer is a list of non-empty pieces. Each send is met by one receive or borrow of pieces of
// the same sizes, or by several unless the Link lends. The Try methods never block: call one again
// with the same pieces until it returns true or status() is an error. One send may be under way
// beside one receive or borrow.
//
// Only Tasks on stream() may use a Link. Destroying one end fails the other, once that has taken
// what was already sent.
class Link {
 public:
  virtual ~Link() = default;

  // True once the pieces' memory is no longer needed.
  virtual bool TrySend(Pieces pieces) = 0;

  // Copies the next transfer into `pieces`.
  virtual bool TryReceive(Pieces pieces) = 0;

  // Points `views`, which come in holding only sizes, at the next transfer. They may be written
  // to, and last until Release(). Their sizes, each padded to a cache line, must fit window().
  virtual bool TryBorrow(std::span<Bytes> views) = 0;
  virtual void Release() = 0;

  // True once all that was sent or received is where it belongs. Only a GPU's Link lags.
  virtual bool TryFlush() { return true; }
  // For Tasks that are moving there. A Link that lends cannot move.
  virtual void MoveTo(Stream& stream) { stream_ = &stream; }
  virtual Rings* rings() { return nullptr; }

  // Whether borrowed views are the sender's own memory. Otherwise they are a copy, laid out as by
  // Pack().
  bool lends() const { return transport_ == Transport::kInProcess; }

  Transport transport() const { return transport_; }
  int64_t window() const { return window_; }
  Stream& stream() const { return *stream_; }
  const absl::Status& status() const { return status_; }
  // The memory that this end holds for transfers.
  virtual int64_t buffer_bytes() const { return 0; }

 protected:
  Link(Stream& stream, Transport transport, int64_t window)
      : stream_(&stream), transport_(transport), window_(window) {}

  // Keeps the first error. Returns false, for a Try method to pass on.
  bool Fail(absl::Status error) {
    status_.Update(std::move(error));
    return false;
  }

 private:
  Stream* stream_;
  Transport transport_;
  int64_t window_;
  absl::Status status_;
};

inline absl::Status PeerClosed() { return absl::UnavailableError("the connection closed"); }

// The space that pieces take when each is padded to a cache line.
int64_t PackedSize(Pieces pieces);

// Points `views` at consecutive places from `base`, keeping their sizes.
void Pack(std::span<Bytes> views, std::byte* base);

// How far a transfer has got.
class Cursor {
 public:
  // What is left of the current piece.
  Bytes Rest(Pieces pieces) const { return pieces[piece_].subspan(offset_); }
  Pieces Following(Pieces pieces) const { return pieces.subspan(piece_ + 1); }
  void Advance(Pieces pieces, size_t bytes);
  // Returns whether the transfer is complete, and if so starts over for the next one.
  bool Finish(Pieces pieces);

 private:
  size_t piece_ = 0;
  size_t offset_ = 0;
};

// Whole transfers.
Task Send(Link& link, Pieces pieces);
Task Receive(Link& link, Pieces pieces);
Task Send(Link& link, Bytes piece);
Task Receive(Link& link, Bytes piece);
Task Flush(Link& link);

}  // namespace gradweld
