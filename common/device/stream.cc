#include "common/device/stream.h"

#include <pthread.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <optional>

namespace gradweld {
namespace {

constexpr std::chrono::milliseconds kHelpLimit(2);

}  // namespace

struct Stream::Entry {
  Entry(TaskGroup* group, Task task, bool* progress)
      : group(group), fiber(std::in_place, std::move(task), progress) {}
  ~Entry() {
    fiber.reset();
    group->Ended();
  }

  TaskGroup* group;
  std::optional<Fiber> fiber;
};

Stream::Stream(std::chrono::microseconds spin)
    : spin_(spin), io_(std::make_unique<boost::asio::io_context>()), thread_([this] { Run(); }) {}

Stream::~Stream() {
  io_->stop();
  thread_.join();
}

void Stream::Wake() {
  if (!polling_ && !wake_posted_.exchange(true)) {
    boost::asio::post(*io_, [this] { wake_posted_.exchange(false); });
  }
}

void Stream::Help(absl::FunctionRef<bool()> done) {
  std::unique_lock lock(driver_, std::try_to_lock);
  if (lock.owns_lock()) {
    if (Drive(Clock::now() + kHelpLimit, done)) return;
    lock.unlock();
  }
  Wake();
}

void Stream::HelpUntil(absl::FunctionRef<bool()> done) {
  const std::lock_guard lock(driver_);
  polling_ = true;
  while (!done()) {
    if (!PollRound()) std::this_thread::yield();
  }
  Drive(Clock::time_point::max(), done);
}

void Stream::Add(TaskGroup* group, Task task) {
  {
    const std::lock_guard lock(inbox_mutex_);
    inbox_.emplace_back(group, std::move(task), &progress_);
    inbox_filled_ = true;
  }
  Wake();
}

void Stream::Run() {
  pthread_setname_np(pthread_self(), "gradweld-stream");
  const auto keep_running = boost::asio::make_work_guard(*io_);
  while (io_->run_one() > 0) {
    io_->poll();
    const std::lock_guard lock(driver_);
    Drive(Clock::time_point::max(), [] { return false; });
  }
}

bool Stream::Drive(Clock::time_point deadline, absl::FunctionRef<bool()> done) {
  Clock::time_point last_progress = Clock::now();
  for (Clock::time_point now = last_progress; now < deadline;) {
    polling_ = true;
    const bool progress = PollRound();
    now = Clock::now();
    if (progress) {
      last_progress = now;
    } else if (now - last_progress >= spin_ || done()) {
      polling_ = false;
      arming_ = true;
      const bool idle = !PollRound();
      arming_ = false;
      if (idle) return true;
    }
  }
  polling_ = false;
  return false;
}

bool Stream::PollRound() {
  if (inbox_filled_) {
    const std::lock_guard lock(inbox_mutex_);
    entries_.splice(entries_.end(), inbox_);
    inbox_filled_ = false;
  }
  DropCancelled();
  progress_ = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = entry->fiber->Poll() ? entries_.erase(entry) : std::next(entry);
  }
  return progress_;
}

// Tasks of one group share memory, so none may run once another is gone. A group that is cancelled
// in the middle of one sweep is finished off by the next.
void Stream::DropCancelled() {
  while (entries_.remove_if([](const Entry& entry) { return entry.group->cancelled_.load(); })) {
  }
}

Streams MakeStreams(int count, std::chrono::microseconds spin) {
  Streams streams(count);
  for (auto& stream : streams) stream = std::make_unique<Stream>(spin);
  return streams;
}

void TaskGroup::Spawn(Stream& stream, Task task) {
  {
    const absl::MutexLock lock(&mutex_);
    ++running_;
    if (std::ranges::find(streams_, &stream) == streams_.end()) streams_.push_back(&stream);
  }
  stream.Add(this, std::move(task));
}

void TaskGroup::Cancel() {
  const absl::MutexLock lock(&mutex_);
  cancelled_ = true;
  if (running_ == 0) return;
  for (Stream* stream : streams_) stream->Wake();
  mutex_.Await(absl::Condition(+[](int* running) { return *running == 0; }, &running_));
}

void TaskGroup::Ended() {
  const absl::MutexLock lock(&mutex_);
  --running_;
}

}  // namespace gradweld
