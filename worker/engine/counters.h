#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "common/transport/link.h"

namespace gradweld {

// What a worker's lanes have done. The fields are those of gradweld.v1.WorkerStats.
struct Counters {
  using Count = std::atomic<int64_t>;

  void Received(const Link& link, int64_t bytes) { Add(received_bytes, link, bytes); }
  void Sent(const Link& link, int64_t bytes) { Add(sent_bytes, link, bytes); }
  void Received(const Link& link, Pieces pieces) { Received(link, TotalOf(pieces)); }
  void Sent(const Link& link, Pieces pieces) { Sent(link, TotalOf(pieces)); }

  std::array<Count, kTransports> received_bytes{};
  std::array<Count, kTransports> sent_bytes{};
  Count updated_elements = 0;
  Count buffer_bytes = 0;
  Count links = 0;

 private:
  static int64_t TotalOf(Pieces pieces) {
    int64_t bytes = 0;
    for (const Bytes piece : pieces) bytes += std::ssize(piece);
    return bytes;
  }

  static void Add(std::array<Count, kTransports>& counts, const Link& link, int64_t bytes) {
    if (bytes == 0) return;
    counts[static_cast<int>(link.transport())].fetch_add(bytes, std::memory_order_relaxed);
  }
};

// Adds to a gauge for as long as it lives.
class Held {
 public:
  explicit Held(Counters::Count& gauge, int64_t amount = 0) : gauge_(gauge) { Set(amount); }
  Held(const Held&) = delete;
  ~Held() { Set(0); }

  void Set(int64_t amount) { gauge_ += amount - std::exchange(amount_, amount); }

 private:
  Counters::Count& gauge_;
  int64_t amount_ = 0;
};

}  // namespace gradweld
