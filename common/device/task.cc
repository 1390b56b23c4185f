#include "common/device/task.h"

namespace gradweld {
namespace {

// Yields the awaiting Task's Fiber.
struct CurrentFiber {
  bool await_ready() const { return false; }
  bool await_suspend(Task::Coroutine waiter) {
    fiber = waiter.promise().fiber;
    return false;
  }
  Fiber* await_resume() const { return fiber; }

  Fiber* fiber = nullptr;
};

}  // namespace

Task Both(Task first, Task second) {
  CurrentFiber current;
  const Fiber* parent = co_await current;
  Fiber a(std::move(first), parent->progress());
  Fiber b(std::move(second), parent->progress());
  co_await Until([&] {
    const bool a_ended = a.Poll();
    const bool b_ended = b.Poll();
    return (a_ended && b_ended) || !a.status().ok() || !b.status().ok();
  });
  co_return a.status().ok() ? b.status() : a.status();
}

}  // namespace gradweld
