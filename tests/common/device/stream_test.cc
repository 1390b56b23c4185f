#include "common/device/stream.h"

#include "absl/synchronization/notification.h"
#include "tests/support.h"

namespace gradweld {
namespace {

Task NotifyWhen(const std::atomic<bool>& flag, absl::Notification& done) {
  co_await Until([&] { return flag.load(); });
  done.Notify();
  co_return absl::OkStatus();
}

Task HoldForever(std::shared_ptr<int> resource) {
  co_await Until([&] { return resource == nullptr; });
  co_return absl::OkStatus();
}

Task Fail() { co_return absl::InternalError("broken"); }

Task Record(Task task, absl::Status& outcome, absl::Notification& done) {
  outcome = co_await task;
  done.Notify();
  co_return outcome;
}

TEST(Stream, NeverMissesAWakeUpOrAHelpingCaller) {
  Stream stream;
  for (int i = 0; i < 2000; ++i) {
    std::atomic<bool> flag = false;
    absl::Notification done;
    TaskGroup tasks;
    tasks.Spawn(stream, NotifyWhen(flag, done));
    if (i % 3 == 0) std::this_thread::yield();
    flag = true;
    i % 2 == 0 ? stream.Wake() : stream.Help([&] { return done.HasBeenNotified(); });
    ASSERT_TRUE(done.WaitForNotificationWithTimeout(absl::Seconds(60))) << i;
  }
}

TEST(Stream, CancellingAGroupDestroysItsTasksAndNoOthers) {
  Stream stream;
  const auto first = std::make_shared<int>();
  const auto second = std::make_shared<int>();
  TaskGroup cancelled;
  TaskGroup spared;
  cancelled.Spawn(stream, Both(HoldForever(first), HoldForever(first)));
  spared.Spawn(stream, HoldForever(second));
  cancelled.Cancel();
  EXPECT_EQ(first.use_count(), 1);
  EXPECT_EQ(second.use_count(), 2);
}

TEST(Stream, BothEndsAtTheFirstError) {
  Stream stream;
  absl::Status outcome;
  absl::Notification done;
  TaskGroup tasks;
  tasks.Spawn(stream, Record(Both(HoldForever(std::make_shared<int>()), Fail()), outcome, done));
  done.WaitForNotification();
  EXPECT_THAT(outcome, FailsWith(absl::StatusCode::kInternal, "broken"));
}

}  // namespace
}  // namespace gradweld
