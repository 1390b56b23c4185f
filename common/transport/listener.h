#pragma once

#include <functional>
#include <memory>

#include "common/transport/handshake.h"

namespace gradweld {

// Whatever hands out Links: a worker.
class LinkHost {
 public:
  using MakeLink = std::function<absl::StatusOr<std::unique_ptr<Link>>(Stream&)>;
  virtual ~LinkHost() = default;

  // If the request is in order, calls `make` with the lane's Stream and serves the Link that it
  // returns. Thread-safe.
  virtual absl::Status Accept(const LinkRequest& request, const MakeLink& make) = 0;

  // The answer both to an unknown job and to a wrong key, so that neither can be guessed at.
  static absl::Status NoSuchJob() {
    return absl::UnauthenticatedError("it has no job with that id and key");
  }
};

// Accepts Links on a TCP port and on a Unix socket, on a thread of its own.
class Listener {
 public:
  static absl::StatusOr<std::unique_ptr<Listener>> Create(const Address& address, LinkHost& host);
  virtual ~Listener() = default;

  virtual const LinkEndpoint& endpoint() const = 0;
};

}  // namespace gradweld
