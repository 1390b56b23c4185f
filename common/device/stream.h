#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "common/device/task.h"

namespace boost::asio {
class io_context;
}

namespace gradweld {

class TaskGroup;

// Runs Tasks, one at a time, on a thread of its own or on a caller that would otherwise block.
// When none can go on it spins for a moment, then sleeps until a socket or Wake() rouses it.
class Stream {
 public:
  using Clock = std::chrono::steady_clock;

  // Held by a Task while others wait for it to move tensor bytes. A Stream with such work is worth
  // spinning for, and is never left unattended.
  class Busy {
   public:
    explicit Busy(Stream& stream) : stream_(stream) {
      ++stream_.busy_;
      stream_.was_busy_ = true;
    }
    Busy(const Busy&) = delete;
    ~Busy() { --stream_.busy_; }

   private:
    Stream& stream_;
  };

  // Without `spin` it takes the cores to be oversubscribed. `home` is a processor for whoever runs
  // its Tasks to move to, on finding that it shares one.
  explicit Stream(std::chrono::microseconds spin = {}, int home = -1);
  // Every TaskGroup that used this Stream must have been cancelled.
  ~Stream();

  // Makes the Stream poll its Tasks again. Callable from any thread.
  void Wake();
  // Likewise, at `when` or sooner. Only the earliest such wish is kept, so a Task that finds itself
  // woken early must ask again.
  void WakeAt(Clock::time_point when);

  // Runs the Tasks on the calling thread until `done`, which saves two wake-ups. Work that stalls
  // or outlasts `limit` is left to the Stream's own thread.
  void Help(absl::FunctionRef<bool()> done, Clock::duration limit = std::chrono::seconds(1));

  // Likewise, but never gives up or sleeps. For work that waits for nothing outside this process.
  void HelpUntil(absl::FunctionRef<bool()> done);

  // The rest is for Links, from inside a Task's condition.

  // Says that something moved, although no Task may have resumed.
  void NoteProgress() { progress_ = true; }
  // True in the last round before sleep. A Link that cannot go on must then arrange a wake-up.
  bool arming() const { return arming_; }
  boost::asio::io_context& io() { return *io_; }

 private:
  friend class TaskGroup;
  struct Alarm;
  struct Entry;

  void Add(TaskGroup* group, Task task);
  void Rouse();
  void Run();
  void Serve();
  // Gives up the driver's lock, and sees to it that the Tasks are polled again when they must be.
  void StopHelping(std::unique_lock<std::mutex> lock, bool armed);
  // The last round before a pause. Returns whether nothing moved.
  bool Settle(bool arm);
  void Yield();
  bool PollRound();
  void DropCancelled();
  void SendOff();

  const std::chrono::microseconds spin_;
  const int home_;
  const std::unique_ptr<boost::asio::io_context> io_;
  const std::unique_ptr<Alarm> alarm_;
  std::atomic<int> helpers_ = 0;
  std::atomic<bool> missed_ = false;  // The Stream's thread was woken while a helper drove.
  std::atomic<bool> wake_posted_ = false;
  std::atomic<bool> polling_ = false;  // Another round is sure to follow, so Wake() can rest.

  std::mutex inbox_mutex_;
  std::list<Entry> inbox_;
  std::atomic<bool> inbox_filled_ = false;

  std::mutex driver_;  // Held by whoever runs the Tasks. Guards the rest of this block.
  std::list<Entry> entries_;
  std::vector<std::pair<TaskGroup*, Stream*>> leaving_;
  bool progress_ = false;
  bool arming_ = false;
  int busy_ = 0;
  bool was_busy_ = false;
  Clock::time_point unarmed_until_;
  Clock::time_point yields_since_;
  Clock::duration yielded_{};

  std::thread thread_;
};

using Streams = std::vector<std::unique_ptr<Stream>>;

Streams MakeStreams(int count, std::chrono::microseconds spin = {},
                    std::span<const int> homes = {});

// Tasks that end together. Thread-safe.
class TaskGroup {
 public:
  ~TaskGroup() { Cancel(); }

  // The Task's result is dropped, so it must deal with its own errors.
  void Spawn(Stream& stream, Task task);

  // Moves its Tasks from one Stream to another. One of them awaits this, while no other can go on
  // and none is Busy or in Both().
  Task Move(Stream& from, Stream& to);

  // Destroys every Task where it waits, and returns when all are gone. Later Tasks never start.
  // Must not be called from a Task.
  void Cancel();

 private:
  friend class Stream;
  void Uses(Stream& stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Ended();

  std::atomic<bool> cancelled_ = false;
  absl::Mutex mutex_;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Stream*> streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradweld
