#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "common/transport/socket.h"

namespace gradweld {

// The shared words of one ring. Positions count bytes since the start and never wrap.
struct RingHeader {
  struct alignas(2 * kCacheLine) Word {
    std::atomic<uint64_t> value;
  };
  Word written;
  Word read;
  // While an end sleeps: the other end's position at which to wake it. Otherwise 0.
  Word wake_reader_at;
  Word wake_writer_at;
};

// Two rings in memory that two processes share. It has no name, so nothing outlives them, and its
// size is sealed, so neither can make the other fault. Each ring is mapped twice in a row, which
// makes any run of up to `capacity` bytes contiguous.
class Segment {
 public:
  // Capacities are multiples of this, the largest page size in use.
  static constexpr int64_t kGranule = 64 << 10;

  static absl::StatusOr<Descriptor> Create(int64_t capacity);
  static absl::StatusOr<Segment> Map(const Descriptor& memory, int64_t capacity);

  int64_t capacity() const { return capacity_; }
  RingHeader& header(int ring) const { return mapping_.as<RingHeader>()[ring]; }
  std::byte* At(int ring, uint64_t position) const {
    return mapping_.data() + kGranule + 2 * capacity_ * ring + position % capacity_;
  }

 private:
  Buffer mapping_;
  int64_t capacity_ = 0;
};

}  // namespace gradweld
