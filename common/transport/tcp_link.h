#pragma once

#include <memory>

#include "common/transport/socket.h"

namespace gradweld {

// A Link over a connected TCP socket. Sends and receives go straight between the socket and the
// pieces; only a borrow needs a buffer, of `window` bytes.
std::unique_ptr<Link> MakeTcpLink(Stream& stream, Descriptor socket, int64_t window);

}  // namespace gradweld
