#pragma once

// How a Link begins: the rank sends a Hello, and the worker answers with a Welcome. On a Unix
// socket the Welcome carries the Segment's descriptor.

#include <array>
#include <chrono>
#include <cstdint>
#include <string>

#include "common/core/route.h"
#include "common/transport/address.h"
#include "common/transport/segment.h"

namespace gradweld {

inline constexpr std::chrono::seconds kHandshakeTimeout(10);

// Where a worker accepts Links.
struct LinkEndpoint {
  Address tcp;
  std::string local_socket;  // An abstract Unix socket's name.
};

// What a Link carries: an optimizer's operations, the bytes of collectives, or word of them.
enum class Channel : uint8_t { kSteps, kBulk, kControl };

// Which Link is wanted, and the proof that the caller may have it.
struct LinkRequest {
  JobId job = 0;
  std::array<char, 64> key{};  // The job's secret, which the coordinator gave its ranks.
  int32_t rank = 0;
  int32_t lane = 0;  // Among all of the job's lanes.
  Channel channel = Channel::kSteps;
  std::array<uint8_t, 7> padding{};  // These bytes are sent too.
};

struct LinkSizes {
  int64_t window = 128 << 10;
  int64_t ring = 256 << 10;  // For each direction, on shared memory.

  bool Valid() const {
    // The smallest window takes a block of gradients and a block of weights.
    return window >= 2 * kBlockElements * SizeOf(DType::kFloat32) && ring <= (64 << 20) &&
           window <= ring / 2 && ring % Segment::kGranule == 0;
  }
};

struct Hello {
  static constexpr uint64_t kProtocol = 0x0002'646c'6577'7767;  // "gwweld", version 2.

  uint64_t protocol = kProtocol;
  LinkRequest request;
  LinkSizes sizes;
};

struct Welcome {
  int32_t code = 0;  // An absl::StatusCode.
  std::array<char, 252> refusal{};
};

// These block, and expect that the socket's buffer has room, or data, for a whole Welcome.
absl::Status SendWelcome(int socket, const absl::Status& verdict, const Descriptor& memory);
absl::StatusOr<Descriptor> ReceiveWelcome(int socket);

// Sets a TCP socket up for use as a Link.
void TuneForLink(int socket);

}  // namespace gradweld
