#include "worker/streams/assignments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

constexpr std::array kPolicyNames{"round_robin", "least_load", "most_free"};

double MeanOf(const std::vector<double>& loads) {
  return std::reduce(loads.begin(), loads.end()) / static_cast<double>(loads.size());
}

}  // namespace

absl::StatusOr<StreamPolicy> ParseStreamPolicy(const std::string& text) {
  const std::string name = absl::StrReplaceAll(
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)), {{"-", "_"}, {" ", "_"}});
  const auto* const found = std::ranges::find(kPolicyNames, name);
  if (found != kPolicyNames.end()) return static_cast<StreamPolicy>(found - kPolicyNames.begin());
  return Invalid("'", Printable(text), "' is not round_robin, least_load or most_free");
}

const char* NameOf(StreamPolicy policy) { return kPolicyNames[static_cast<size_t>(policy)]; }

Assignments::Seat::Seat(Assignments& table, Request request, int stream)
    : table_(table),
      request_(std::move(request)),
      memory_(table.memory_, stream, request_.fence),
      pinned_(table.pinned_, stream, request_.fence) {}

Assignments::Seat::~Seat() {
  const absl::MutexLock lock(&table_.mutex_);
  table_.seats_.erase(request_.name);
}

void Assignments::Seat::MoveTo(int stream) {
  memory_.MoveTo(stream);
  pinned_.MoveTo(stream);
  assigned_ = true;
}

Assignments::Assignments(std::shared_ptr<Arena> memory, std::shared_ptr<Arena> pinned,
                         StreamPolicy policy)
    : memory_(std::move(memory)),
      pinned_(std::move(pinned)),
      policy_(policy),
      runs_(memory_->pools()) {}

std::unique_ptr<Assignments::Seat> Assignments::Assign(Request request) {
  const absl::MutexLock lock(&mutex_);
  const int stream = Choose(request.family);
  std::unique_ptr<Seat> seat(new Seat(*this, std::move(request), stream));
  seats_[seat->request_.name] = seat.get();
  return seat;
}

int Assignments::Reassign(Seat& seat) {
  const absl::MutexLock lock(&mutex_);
  if (!seat.assigned_) seat.MoveTo(Choose(seat.request_.family));
  return seat.memory_.pool();
}

int Assignments::Choose(uint64_t family) {
  std::vector<int> kin(runs_.size());
  for (const auto& [name, seat] : seats_) {
    if (family != 0 && seat->request_.family == family && seat->assigned_) {
      ++kin[seat->memory_.pool()];
    }
  }
  const int stream = std::ranges::min(Ranked(policy_), {}, [&](int each) { return kin[each]; });
  // A family takes one turn, so that the first members of families do not all meet.
  if (std::ranges::max(kin) == 0) turn_ = stream + 1;
  return stream;
}

std::vector<int> Assignments::Ranked(StreamPolicy policy) const {
  const std::vector<PoolStats> pools = memory_->Stats();
  std::vector<int> streams(pools.size());
  std::iota(streams.begin(), streams.end(), 0);
  if (policy == StreamPolicy::kRoundRobin) {
    std::ranges::rotate(streams, streams.begin() + turn_);
    return streams;
  }
  std::ranges::stable_sort(streams, {}, [&](int stream) {
    return policy == StreamPolicy::kLeastLoad ? pools[stream].allocated_bytes
                                              : -pools[stream].free_bytes();
  });
  return streams;
}

absl::StatusOr<Assignments::Seat*> Assignments::Named(const std::string& name) const {
  const auto found = seats_.find(name);
  if (found != seats_.end()) return found->second;
  return absl::NotFoundError("there is no operation '" + Printable(name.substr(0, 200)) + "'");
}

absl::Status Assignments::Pin(const std::string& name, int stream) {
  if (stream < 0 || stream >= memory_->pools()) {
    return Invalid("there is no stream ", stream, ": the streams are 0 to ", memory_->pools() - 1);
  }
  const absl::MutexLock lock(&mutex_);
  GW_ASSIGN(Seat* const seat, Named(name));
  if (seat->anchored_ && stream != seat->memory_.pool()) {
    return absl::FailedPreconditionError(name + " shares its stream with a trainer, and must stay");
  }
  seat->MoveTo(stream);
  seat->is_pinned_ = true;
  return absl::OkStatus();
}

void Assignments::Unassign(Seat& seat) {
  seat.is_pinned_ = false;
  seat.assigned_ = seat.anchored_.load();
}

absl::Status Assignments::Unassign(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  GW_ASSIGN(Seat* const seat, Named(name));
  Unassign(*seat);
  return absl::OkStatus();
}

void Assignments::Clear() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [name, seat] : seats_) Unassign(*seat);
}

Assignments::Entry Assignments::EntryOf(const Seat& seat) {
  return {seat.request_.name, seat.memory_.pool(), seat.memory_.bytes(), seat.is_pinned_};
}

absl::StatusOr<std::optional<Assignments::Entry>> Assignments::Find(const std::string& name) const {
  const absl::MutexLock lock(&mutex_);
  GW_ASSIGN(const Seat* const seat, Named(name));
  return seat->assigned_ ? std::optional(EntryOf(*seat)) : std::nullopt;
}

std::vector<Assignments::Entry> Assignments::List() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<Entry> entries;
  for (const auto& [name, seat] : seats_) {
    if (seat->assigned_) entries.push_back(EntryOf(*seat));
  }
  return entries;
}

std::vector<double> Assignments::Loads() const {
  std::vector<double> loads;
  for (const PoolStats& pool : memory_->Stats()) {
    loads.push_back(static_cast<double>(pool.allocated_bytes));
  }
  return loads;
}

bool Assignments::IsBalanced(double tolerance) const {
  const std::vector<double> loads = Loads();
  const double mean = MeanOf(loads);
  return std::ranges::all_of(
      loads, [&](double load) { return std::abs(load - mean) <= tolerance * mean; });
}

// Each move is the one that takes most off the sum of the loads' squares.
int Assignments::Balance() {
  const absl::MutexLock lock(&mutex_);
  std::vector<double> loads = Loads();
  const double mean = MeanOf(loads);
  std::vector<Seat*> movable;
  for (const auto& [name, seat] : seats_) {
    if (seat->assigned_ && !seat->is_pinned_ && !seat->anchored_) movable.push_back(seat);
  }
  int moved = 0;
  for (; !movable.empty(); ++moved) {
    const auto lightest = std::ranges::min_element(loads);
    const auto gain = [&](const Seat* seat) {
      const double load = loads[seat->memory_.pool()];
      const auto bytes = static_cast<double>(seat->memory_.bytes());
      return load > (1 + kTolerance) * mean ? bytes * (load - *lightest - bytes) : 0;
    };
    const auto best = std::ranges::max_element(movable, {}, gain);
    if (*lightest >= (1 - kTolerance) * mean || gain(*best) <= 0) break;
    const auto bytes = static_cast<double>((*best)->memory_.bytes());
    loads[(*best)->memory_.pool()] -= bytes;
    *lightest += bytes;
    (*best)->MoveTo(static_cast<int>(lightest - loads.begin()));
    movable.erase(best);
  }
  return moved;
}

}  // namespace gradweld
