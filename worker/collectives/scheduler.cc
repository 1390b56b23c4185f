#include "worker/collectives/scheduler.h"

#include <algorithm>

namespace gradweld {
namespace {

constexpr size_t kOperationsPerOrder = 1024;
constexpr int64_t kOrdersPerRank = 64;
constexpr int64_t kSlicesPerRank = 2;

}  // namespace

void Scheduler::Add(Pending* operation) {
  queue_[{operation->priority, ++arrivals_}] = {operation};
}

bool Scheduler::HasRoom(const Pending& operation) const {
  return std::ranges::all_of(operation.parties, [&](const Party& party) {
    const Load& load = loads_[party.rank];
    return load.orders < kOrdersPerRank && load.bytes < kSlicesPerRank * slice_bytes_;
  });
}

std::optional<Scheduler::Batch> Scheduler::Next(absl::Time now) {
  if (queue_.empty()) return std::nullopt;
  Entry& head = queue_.begin()->second;
  const Pending& first = *head.operation;
  Batch batch{.operations = {head.operation}};
  if (first.runs_inline()) {
    queue_.erase(queue_.begin());
    return batch;
  }
  if (!HasRoom(first)) return std::nullopt;

  batch.order = ++last_order_;
  batch.slice = head.next_slice++;
  batch.slices = (first.bytes + slice_bytes_ - 1) / slice_bytes_;
  int64_t bytes = first.bytes / batch.slices;
  auto next = head.next_slice == batch.slices ? queue_.erase(queue_.begin()) : queue_.end();
  // Those that could run inline join in, since the order's cost has been paid.
  while (batch.slices == 1 && first.group && next != queue_.end() &&
         batch.operations.size() < kOperationsPerOrder) {
    Pending* const more = next->second.operation;
    if (!more->group || more->group->id != first.group->id || bytes + more->bytes > slice_bytes_) {
      break;
    }
    bytes += more->bytes;
    batch.operations.push_back(more);
    next = queue_.erase(next);
  }
  for (const Party& party : first.parties) {
    ++loads_[party.rank].orders;
    loads_[party.rank].bytes += bytes;
  }
  running_[batch.order] = {{bytes, std::ssize(batch.operations)}, now, first.parties.size()};
  return batch;
}

std::optional<Scheduler::Measurement> Scheduler::Finished(int rank, uint64_t order,
                                                          absl::Time now) {
  const auto found = running_.find(order);
  if (found == running_.end()) return std::nullopt;
  Running& running = found->second;
  --loads_[rank].orders;
  loads_[rank].bytes -= running.size.bytes;
  if (--running.unfinished_ranks > 0) return std::nullopt;
  Measurement measurement = running.size;
  measurement.time = now - std::max(running.started, std::exchange(last_finish_, now));
  running_.erase(found);
  return measurement;
}

std::optional<int32_t> Scheduler::NextPriority() const {
  if (queue_.empty()) return std::nullopt;
  return queue_.begin()->first.first;
}

bool Scheduler::Involves(int rank) const {
  return loads_[rank].orders > 0 || std::ranges::any_of(queue_, [&](const auto& entry) {
           const auto& parties = entry.second.operation->parties;
           return std::ranges::find(parties, rank, &Party::rank) != parties.end();
         });
}

}  // namespace gradweld
