#include "python/binding/waiting.h"

namespace gradweld::python {

std::optional<nb::python_error> AwaitDone(Client& client, const Handle& handle,
                                          std::optional<nb::python_error> interrupt) {
  const bool has_peers = client.options().world_size > 1;
  for (bool again = false;;) {
    if (interrupt) {
      const nb::gil_scoped_release release;
      if (!handle.WaitFor(absl::Seconds(1)) && (again || (has_peers && !handle.agreed()))) {
        client.Abort("was interrupted");
      }
    }
    try {
      AwaitInterruptibly(handle, absl::InfiniteDuration());
      return interrupt;
    } catch (nb::python_error& raised) {
      again = interrupt.has_value();
      interrupt.emplace(std::move(raised));
    }
  }
}

Handle Finish(Client& client, Handle handle) {
  if (auto interrupt = AwaitDone(client, handle)) throw std::move(*interrupt);
  CheckOutcome(client, handle);
  return handle;
}

}  // namespace gradweld::python
