#include "client/collectives/gate.h"

#include <algorithm>
#include <bit>

namespace gradweld {

Gate::Index::Key Gate::Index::KeyOf(const Claim& claim, const CollectiveOperation* owner) {
  return {2 * std::bit_width(claim.end - claim.begin) + (claim.gapped ? 1 : 0), claim.begin, owner,
          claim.end};
}

void Gate::Index::Insert(const Claim& claim, CollectiveOperation* owner) {
  claims_[KeyOf(claim, owner)] = {claim, owner};
}

void Gate::Index::Erase(const Claim& claim, const CollectiveOperation* owner) {
  claims_.erase(KeyOf(claim, owner));
}

void Gate::Index::Search(const Claim& claim, Operations& owners) {
  for (auto entry = claims_.begin(); entry != claims_.end();) {
    const int kind = std::get<0>(entry->first);
    const bool interleaves = claim.gapped && kind % 2 == 1;
    const uintptr_t reach = interleaves ? 0 : std::min(claim.begin, uintptr_t{1} << (kind / 2));
    const Key end{kind, interleaves ? claim.begin + 1 : claim.end, nullptr, 0};
    entry = claims_.lower_bound({kind, claim.begin - reach, nullptr, 0});
    while (entry != claims_.end() && entry->first < end) {
      const auto& [other, owner] = entry->second;
      const bool meets = claim.Meets(other);
      if (meets) owners.push_back(owner);
      const bool covers = claim.gapped ? other.gapped && other.end == claim.end
                                       : claim.begin <= other.begin && other.end <= claim.end;
      entry = meets && covers && claim.writes ? claims_.erase(entry) : std::next(entry);
    }
    entry = claims_.lower_bound({kind + 1, 0, nullptr, 0});
  }
}

Gate::Operations Gate::Predecessors(const CollectiveOperation& operation) const {
  const auto is_fence = [](const CollectiveOperation& each) {
    return each.collective == Collective::kBarrier && each.line.empty();
  };
  Operations earlier;
  if (!operation.drains && !is_fence(operation)) return earlier;
  for (auto entry = unfinished_.end(); entry != unfinished_.begin();) {
    CollectiveOperation* const other = (--entry)->second;
    if (operation.drains ? RowOf(other->collective).pairwise() : !other->line.empty()) continue;
    earlier.push_back(other);
    if (operation.drains ? other->drains : is_fence(*other)) break;
  }
  return earlier;
}

Gate::Operations Gate::Add(CollectiveOperation* operation) {
  Operations blockers = Predecessors(*operation);
  unfinished_[operation->submission.token] = operation;
  const auto index = [&](CollectiveOperation* owner) {
    for (const Claim& claim : owner->layout.claims) {
      (claim.writes ? writes_ : reads_).Insert(claim, owner);
    }
  };
  if (unfinished_.size() == 1) {
    alone_ = operation;
  } else {
    if (alone_ != nullptr) index(std::exchange(alone_, nullptr));
    for (const Claim& claim : operation->layout.claims) {
      writes_.Search(claim, blockers);
      if (claim.writes) reads_.Search(claim, blockers);
    }
    index(operation);
  }
  for (CollectiveOperation* blocker : blockers) {
    if (!blocker->dependents.empty() && blocker->dependents.back() == operation) continue;
    blocker->dependents.push_back(operation);
    ++operation->blockers;
  }
  if (operation->marker) {
    marked_.push_back(operation);
    ++operation->blockers;
  }
  if (operation->blockers > 0 || (!held_.empty() && held_.contains(operation->line))) {
    held_[operation->line].push_back(operation);
  } else {
    open_.push_back(operation);
  }
  return blockers;
}

void Gate::Finished(CollectiveOperation* operation) {
  unfinished_.erase(operation->submission.token);
  if (std::exchange(alone_, nullptr) == operation) return;
  for (const Claim& claim : operation->layout.claims) {
    (claim.writes ? writes_ : reads_).Erase(claim, operation);
  }
  for (CollectiveOperation* dependent : operation->dependents) Unblock(dependent);
}

void Gate::Unblock(CollectiveOperation* operation) {
  if (--operation->blockers > 0) return;
  const auto line = held_.find(operation->line);
  std::deque<CollectiveOperation*>& held = line->second;
  for (; !held.empty() && held.front()->blockers == 0; held.pop_front()) {
    open_.push_back(held.front());
  }
  if (held.empty()) held_.erase(line);
}

bool Gate::Poll() {
  for (; !marked_.empty(); marked_.pop_front()) {
    CollectiveOperation* const operation = marked_.front();
    const absl::StatusOr<bool> reached = operation->marker();
    if (!reached.value_or(true)) break;
    if (!reached.ok()) operation->submission.defect = MessageOf(reached.status());
    operation->marker = nullptr;
    Unblock(operation);
  }
  return !open_.empty();
}

CollectiveOperation* Gate::Next() {
  if (open_.empty()) return nullptr;
  CollectiveOperation* const operation = open_.front();
  open_.pop_front();
  return operation;
}

}  // namespace gradweld
