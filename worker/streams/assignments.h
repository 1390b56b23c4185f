#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/device/arena.h"

namespace gradweld {

enum class StreamPolicy : uint8_t { kRoundRobin, kLeastLoad, kMostFree };

// Takes "round_robin", "least_load" or "most_free", in any letter case, with hyphens too.
absl::StatusOr<StreamPolicy> ParseStreamPolicy(const std::string& text);
const char* NameOf(StreamPolicy policy);

// Which Stream each of a worker's operations runs on, and so which pools hold its memory. A
// stream's load is the bytes allocated in its pool of the worker's own memory. Thread-safe.
class Assignments {
 public:
  static constexpr double kTolerance = 0.1;

  struct Request {
    std::string name;
    // Operations of one family are meant to run side by side, so they are spread out first.
    uint64_t family = 0;
    Arena::Account::Fence fence;
  };

  // An operation's place in the table, for as long as it lives.
  class Seat {
   public:
    ~Seat();

    // One that was unassigned gets a stream anew.
    int stream() { return assigned_ ? memory_.pool() : table_.Reassign(*this); }
    // For an operation that cannot leave its stream.
    void Anchor() { anchored_ = true; }
    void CountRun() { ++table_.runs_[memory_.pool()]; }

    Arena::Account& memory() { return memory_; }
    Arena::Account& pinned() { return pinned_; }

   private:
    friend class Assignments;
    Seat(Assignments& table, Request request, int stream);
    void MoveTo(int stream);

    Assignments& table_;
    const Request request_;
    Arena::Account memory_;
    Arena::Account pinned_;
    std::atomic<bool> assigned_ = true;
    std::atomic<bool> anchored_ = false;
    bool is_pinned_ = false;
  };

  struct Entry {
    std::string name;
    int stream = 0;
    int64_t bytes = 0;
    bool pinned = false;
  };

  // Both arenas have a pool for each stream.
  Assignments(std::shared_ptr<Arena> memory, std::shared_ptr<Arena> pinned, StreamPolicy policy);

  // The name must not be in use. The Seat must not outlive the table.
  std::unique_ptr<Seat> Assign(Request request);

  // These fail with NotFound for an unknown name, and with InvalidArgument for an unknown stream.
  absl::Status Pin(const std::string& name, int stream);
  absl::Status Unassign(const std::string& name);
  // Nothing while it is unassigned.
  absl::StatusOr<std::optional<Entry>> Find(const std::string& name) const;
  void Clear();
  std::vector<Entry> List() const;

  int LeastLoaded() const { return Ranked(StreamPolicy::kLeastLoad)[0]; }
  int MostFree() const { return Ranked(StreamPolicy::kMostFree)[0]; }

  // Moves operations from streams more than kTolerance over the mean load to those more than that
  // under it, for as long as that helps. Returns how many it moved. Pinned ones stay.
  int Balance();
  // Whether every load is within this fraction of the mean.
  bool IsBalanced(double tolerance = kTolerance) const;

  StreamPolicy policy() const { return policy_; }
  int64_t runs(int stream) const { return runs_[stream]; }
  Arena& memory() const { return *memory_; }
  Arena& pinned() const { return *pinned_; }

 private:
  int Reassign(Seat& seat);
  int Choose(uint64_t family) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Seat*> Named(const std::string& name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The streams, best first.
  std::vector<int> Ranked(StreamPolicy policy) const;
  std::vector<double> Loads() const;
  static Entry EntryOf(const Seat& seat);
  static void Unassign(Seat& seat);

  const std::shared_ptr<Arena> memory_;
  const std::shared_ptr<Arena> pinned_;
  const StreamPolicy policy_;
  std::vector<std::atomic<int64_t>> runs_;
  std::atomic<int> turn_ = 0;

  mutable absl::Mutex mutex_;
  std::map<std::string, Seat*> seats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradweld
