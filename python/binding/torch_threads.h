#pragma once

#include "absl/functional/function_ref.h"

namespace gradweld::python {

// Calls `work(number)` on each of the caller's OpenMP threads, or only `work(0)` if torch has none.
// After a backward pass those threads spin for milliseconds, and would take turns with any others
// on their cores.
void RunOnTorchThreads(absl::FunctionRef<void(int)> work);

}  // namespace gradweld::python
