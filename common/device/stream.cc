#include "common/device/stream.h"

#include <pthread.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <optional>

#include "common/device/host.h"

namespace gradweld {
namespace {

using std::chrono::microseconds;

// How long a blocked caller polls in vain before it sleeps, with a core of its own and without.
constexpr microseconds kHelperSpin(500);
constexpr microseconds kCrowdedHelperSpin(100);
// A thread that polls offers its core to other threads once nothing has moved for this long.
constexpr microseconds kYieldAfter(20);
constexpr microseconds kOthersRan(5);
constexpr microseconds kYieldWindow(1000);
constexpr microseconds kTooMuchYielded(100);
// A caller that has helped is often back at once. Until this has passed the Links are not armed,
// which spares the peers a system call for each message and this process a needless wake-up.
constexpr microseconds kGrace(500);

}  // namespace

struct Stream::Alarm {
  explicit Alarm(boost::asio::io_context& io) : timer(io) {}

  std::mutex mutex;
  boost::asio::steady_timer timer;
  std::atomic<Clock::time_point> due = Clock::time_point::max();
};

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

Stream::Stream(std::chrono::microseconds spin, int home)
    : spin_(spin),
      home_(home),
      io_(std::make_unique<boost::asio::io_context>()),
      alarm_(std::make_unique<Alarm>(*io_)),
      thread_([this] { Run(); }) {}

Stream::~Stream() {
  io_->stop();
  thread_.join();
}

void Stream::Wake() {
  if (!polling_) Rouse();
}

void Stream::Rouse() {
  if (!wake_posted_.exchange(true)) {
    boost::asio::post(*io_, [this] { wake_posted_.exchange(false); });
  }
}

void Stream::WakeAt(Clock::time_point when) {
  if (alarm_->due.load() <= when) return;
  const std::lock_guard lock(alarm_->mutex);
  if (alarm_->due.load() <= when) return;
  alarm_->due = when;
  alarm_->timer.expires_at(when);
  alarm_->timer.async_wait([this, when](const boost::system::error_code& /*cancelled*/) mutable {
    alarm_->due.compare_exchange_strong(when, Clock::time_point::max());
  });
}

void Stream::Help(absl::FunctionRef<bool()> done, Clock::duration limit) {
  const bool crowded = spin_ == microseconds();
  const Clock::time_point start = Clock::now();
  Clock::time_point last_progress = start;
  std::unique_lock lock(driver_, std::defer_lock);
  bool armed = false;
  ++helpers_;
  while (!armed) {
    const bool driving = lock.owns_lock() || lock.try_lock();
    if (driving) polling_ = true;
    const bool progress = driving && PollRound();
    const Clock::time_point now = Clock::now();
    if (done() || now - start >= limit) break;
    if (progress) {
      last_progress = now;
    } else if (now - last_progress >= (crowded ? kCrowdedHelperSpin : kHelperSpin)) {
      if (!driving) break;
      armed = Settle(/*arm=*/true);
    } else if (!driving) {
      std::this_thread::yield();
    } else if (crowded || now - last_progress >= kYieldAfter) {
      Yield();
    }
  }
  --helpers_;
  if (lock.owns_lock()) return StopHelping(std::move(lock), armed);
  Rouse();  // The Stream's thread may be making way for this one.
}

void Stream::HelpUntil(absl::FunctionRef<bool()> done) {
  ++helpers_;
  std::unique_lock lock(driver_);
  polling_ = true;
  while (!done()) {
    if (!PollRound()) std::this_thread::yield();
  }
  --helpers_;
  StopHelping(std::move(lock), /*armed=*/false);
}

void Stream::StopHelping(std::unique_lock<std::mutex> lock, bool armed) {
  bool settled = armed;
  for (int round = 0; !settled && round < 4; ++round) settled = Settle(/*arm=*/busy_ > 0);
  armed = armed || busy_ > 0;
  unarmed_until_ = armed ? Clock::time_point() : Clock::now() + kGrace;
  const Clock::time_point check = unarmed_until_;
  lock.unlock();
  if (!settled || missed_) {
    Wake();
  } else if (!armed) {
    WakeAt(check);
  }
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
    missed_ = true;
    const std::unique_lock lock(driver_, std::try_to_lock);
    if (lock.owns_lock()) Serve();
  }
}

void Stream::Serve() {
  was_busy_ = false;
  for (Clock::time_point last_progress = Clock::now(); helpers_ == 0;) {
    polling_ = true;
    const bool progress = PollRound();
    const Clock::time_point now = Clock::now();
    if (progress) {
      last_progress = now;
    } else if (now - last_progress >= spin_ || (busy_ == 0 && !was_busy_)) {
      const bool arm = busy_ > 0 || now >= unarmed_until_;
      if (!Settle(arm)) continue;
      if (!arm) WakeAt(unarmed_until_);
      return;
    } else if (now - last_progress >= kYieldAfter) {
      Yield();
    }
  }
  polling_ = false;
}

// Linux often wakes a thread on the core of the one that woke it, and takes many milliseconds to
// part two that keep yielding to each other. So one whose yields have lately given others much of
// the time goes to its home, which is no other Stream's in the job.
void Stream::Yield() {
  const Clock::time_point before = Clock::now();
  std::this_thread::yield();
  const Clock::duration away = Clock::now() - before;
  if (home_ < 0 || away < kOthersRan) return;
  if (before - yields_since_ > kYieldWindow) {
    yields_since_ = before;
    yielded_ = {};
  }
  yielded_ += away;
  if (yielded_ < kTooMuchYielded) return;
  MoveToProcessor(home_);
  yields_since_ = {};
}

bool Stream::Settle(bool arm) {
  polling_ = false;
  missed_ = false;
  arming_ = arm;
  const bool idle = !PollRound();
  arming_ = false;
  return idle;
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
  if (!leaving_.empty()) SendOff();
  return progress_;
}

void Stream::SendOff() {
  for (const auto& [group, target] : std::exchange(leaving_, {})) {
    {
      const std::lock_guard lock(target->inbox_mutex_);
      for (auto next = entries_.begin(); next != entries_.end();) {
        const auto entry = next++;
        if (entry->group != group) continue;
        entry->fiber->set_progress(&target->progress_);
        target->inbox_.splice(target->inbox_.end(), entries_, entry);
      }
      target->inbox_filled_ = true;
    }
    target->Wake();
  }
}

// Tasks of one group share memory, so none may run once another is gone. A group that is cancelled
// in the middle of one sweep is finished off by the next.
void Stream::DropCancelled() {
  while (entries_.remove_if([](const Entry& entry) { return entry.group->cancelled_.load(); })) {
  }
}

Streams MakeStreams(int count, std::chrono::microseconds spin, std::span<const int> homes) {
  Streams streams(count);
  for (int i = 0; i < count; ++i) {
    streams[i] = std::make_unique<Stream>(spin, i < std::ssize(homes) ? homes[i] : -1);
  }
  return streams;
}

void TaskGroup::Spawn(Stream& stream, Task task) {
  {
    const absl::MutexLock lock(&mutex_);
    ++running_;
    Uses(stream);
  }
  stream.Add(this, std::move(task));
}

void TaskGroup::Uses(Stream& stream) {
  if (std::ranges::find(streams_, &stream) == streams_.end()) streams_.push_back(&stream);
}

Task TaskGroup::Move(Stream& from, Stream& to) {
  {
    const absl::MutexLock lock(&mutex_);
    Uses(to);
  }
  from.leaving_.emplace_back(this, &to);
  co_await NextRound();
  co_return absl::OkStatus();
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
