#pragma once

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "client/collectives/collective_operation.h"

namespace gradweld {

// Holds an operation back until it may touch its tensors: until earlier ones that write what it
// uses, or use what it writes, are done, and until a GPU has produced them. So operations behave
// as if they ran in order, although fusion and priorities reorder them. Not thread-safe.
class Gate {
 public:
  using Operations = std::vector<CollectiveOperation*>;

  // Returns the operations that it must wait for. An unnamed barrier also waits for the earlier
  // unnamed collectives, and one that drains for all.
  Operations Add(CollectiveOperation* operation);
  void Finished(CollectiveOperation* operation);

  bool awaits_gpu() const { return !marked_.empty(); }
  // Returns whether any operation may now go.
  bool Poll();
  // Null if none may.
  CollectiveOperation* Next();

 private:
  // Claims by their length's highest bit, whether they have gaps, and their start, so that a search
  // looks only at neighbours.
  class Index {
   public:
    void Insert(const Claim& claim, CollectiveOperation* owner);
    void Erase(const Claim& claim, const CollectiveOperation* owner);
    // Adds the owners of claims that meet `claim`. One that writes takes the place of those that it
    // covers, since whoever would wait for them now waits for it.
    void Search(const Claim& claim, Operations& owners);

   private:
    using Key = std::tuple<int, uintptr_t, const CollectiveOperation*, uintptr_t>;
    static Key KeyOf(const Claim& claim, const CollectiveOperation* owner);

    absl::btree_map<Key, std::pair<Claim, CollectiveOperation*>> claims_;
  };

  Operations Predecessors(const CollectiveOperation& operation) const;
  void Unblock(CollectiveOperation* operation);

  Index reads_;
  Index writes_;
  // An operation's claims are indexed only when a second one comes while it is unfinished.
  CollectiveOperation* alone_ = nullptr;
  absl::btree_map<uint64_t, CollectiveOperation*> unfinished_;  // By token.
  std::deque<CollectiveOperation*> marked_;
  absl::flat_hash_map<std::string, std::deque<CollectiveOperation*>> held_;  // By line.
  std::deque<CollectiveOperation*> open_;
};

}  // namespace gradweld
