#pragma once

#include <cstdint>
#include <string>

#include "common/core/status.h"

namespace gradweld {

struct Address {
  // Takes "HOST:PORT" or "[IPV6]:PORT".
  static absl::StatusOr<Address> Parse(const std::string& text);
  std::string ToString() const;

  std::string host = "127.0.0.1";
  uint16_t port = 0;
};

// Says why `address` cannot be listened on, if it cannot: the libraries that listen only log that.
absl::Status CheckCanListen(const Address& address);

// Whether everything that `host` resolves to is on loopback.
absl::StatusOr<bool> IsLoopback(const std::string& host);
bool IsWildcard(const std::string& host);

// The first numeric address that `host` resolves to.
absl::StatusOr<std::string> NumericHost(const std::string& host);

// This host's address on the way to `peer`. Sends nothing.
absl::StatusOr<std::string> LocalHostTowards(const std::string& peer);

// The IPv4 address of a network interface such as "eth0".
absl::StatusOr<std::string> HostOfInterface(const std::string& name);

}  // namespace gradweld
