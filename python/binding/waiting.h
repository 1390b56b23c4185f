#pragma once

// Waiting for an optimizer's operations, which use the caller's tensors and so cannot be abandoned.

#include <optional>

#include "python/binding/session.h"

namespace gradweld::python {

// Waits until the operation is done. If a signal handler raises meanwhile, that is returned. The
// job is given up if other ranks have yet to arrive, or if a handler raises again.
std::optional<nb::python_error> AwaitDone(Client& client, const Handle& handle,
                                          std::optional<nb::python_error> interrupt = {});

// Likewise, and then raises that or the operation's error.
Handle Finish(Client& client, Handle handle);

}  // namespace gradweld::python
