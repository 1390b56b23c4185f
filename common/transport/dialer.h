#pragma once

#include <memory>

#include "common/transport/handshake.h"

namespace gradweld {

// Opens a Link to a worker's lane. Shared memory works only on the worker's host, and elsewhere
// fails at once with NotFound.
absl::StatusOr<std::unique_ptr<Link>> Dial(Transport transport, const LinkEndpoint& endpoint,
                                           const Hello& hello, Stream& stream);

}  // namespace gradweld
