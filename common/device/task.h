#pragma once

// Tasks are coroutines that a Stream runs. A Task waits by giving the Stream a condition to poll,
// and is cancelled by being destroyed where it waits.

#include <coroutine>
#include <exception>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/core/status.h"

namespace gradweld {

class Fiber;

// A coroutine that starts when it is awaited, or given to a Fiber, and yields a Status.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Coroutine = std::coroutine_handle<promise_type>;

  struct promise_type {
    struct ResumeParent : std::suspend_always {
      std::coroutine_handle<> await_suspend(Coroutine self) noexcept {
        return self.promise().parent;
      }
    };

    Task get_return_object() { return Task(Coroutine::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    ResumeParent final_suspend() noexcept { return {}; }
    void return_value(absl::Status result) { status = std::move(result); }
    void unhandled_exception() { std::terminate(); }

    Fiber* fiber = nullptr;
    std::coroutine_handle<> parent = std::noop_coroutine();
    absl::Status status;
  };

  Task(Task&& other) noexcept : coroutine_(std::exchange(other.coroutine_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (coroutine_) coroutine_.destroy();
  }

  bool await_ready() const { return false; }
  Coroutine await_suspend(Coroutine parent) {
    coroutine_.promise().parent = parent;
    coroutine_.promise().fiber = parent.promise().fiber;
    return coroutine_;
  }
  absl::Status await_resume() { return std::move(coroutine_.promise().status); }

 private:
  friend class Fiber;
  explicit Task(Coroutine coroutine) : coroutine_(coroutine) {}

  Coroutine coroutine_;
};

// One line of execution: a Task, the Tasks that it awaits, and the condition that they wait for.
class Fiber {
 public:
  // Sets `*progress` whenever it runs.
  Fiber(Task task, bool* progress)
      : task_(std::move(task)), waiter_(task_.coroutine_), progress_(progress) {
    task_.coroutine_.promise().fiber = this;
  }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the Task on if its condition holds. Returns whether the Task has ended.
  bool Poll() {
    if (!task_.coroutine_.done() && ready_()) {
      *progress_ = true;
      turns_ = kTurns;
      waiter_.resume();
    }
    return task_.coroutine_.done();
  }

  // Returns whether `waiter` must suspend. `ready` must live until it is resumed.
  bool Park(std::coroutine_handle<> waiter, absl::FunctionRef<bool()> ready) {
    if (turns_-- > 0 && ready()) return false;
    waiter_ = waiter;
    std::construct_at(&ready_, ready);
    return true;
  }

  void Pause(std::coroutine_handle<> waiter) {
    turns_ = 0;
    Park(waiter, Always);
  }

  // OK until the Task has ended.
  const absl::Status& status() const { return task_.coroutine_.promise().status; }
  bool* progress() const { return progress_; }
  void set_progress(bool* progress) { progress_ = progress; }

 private:
  // After this many waits that did not have to wait, other Fibers get their turn.
  static constexpr int kTurns = 4;
  static bool Always() { return true; }

  Task task_;
  std::coroutine_handle<> waiter_;
  absl::FunctionRef<bool()> ready_ = Always;
  bool* progress_;
  int turns_ = 0;
};

// `co_await Until(condition)` resumes once the condition has returned true, and does not call it
// again. Whoever makes it true from outside the Stream must wake the Stream.
template <class Condition>
class [[nodiscard]] Until {
 public:
  explicit Until(Condition condition) : condition_(std::move(condition)) {}

  bool await_ready() const { return false; }
  bool await_suspend(Task::Coroutine waiter) {
    return waiter.promise().fiber->Park(waiter, condition_);
  }
  void await_resume() const {}

 private:
  Condition condition_;
};

// Suspends until the Fiber is next polled.
class [[nodiscard]] NextRound : public std::suspend_always {
 public:
  void await_suspend(Task::Coroutine waiter) const { waiter.promise().fiber->Pause(waiter); }
};

inline auto UntilCancelled() {
  return Until([] { return false; });
}

// Runs two Tasks side by side. Ends when both have, or at the first error.
Task Both(Task first, Task second);

}  // namespace gradweld
