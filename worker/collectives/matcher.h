#pragma once

#include <deque>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "worker/collectives/pending.h"

namespace gradweld {

// Finds the operation that a submission belongs to. A rank's nth collective of some name meets the
// other ranks' nth of that name, and having no name is one more name. A recv meets the oldest send
// with its name and tag.
class Matcher {
 public:
  struct Match {
    Pending* operation = nullptr;
    bool complete = false;  // No other rank is missing, and the Matcher has forgotten it.
  };

  explicit Matcher(int ranks) : ranks_(ranks) {}

  // Calls `create` if this is the operation's first submission. The caller adds the Party.
  Match Add(int rank, const Submission& submission, absl::FunctionRef<Pending*()> create);

  // Forgets a send or a recv that will not be met.
  void Withdraw(const Pending& operation);
  // Forgets every collective.
  void Abandon() { lines_.clear(); }

  // Who is still awaited. Empty for a recv from any rank.
  std::vector<int> Missing(const Pending& operation) const;

 private:
  struct Line {
    std::deque<Pending*> operations;
    uint64_t completed = 0;
    std::vector<uint64_t> submitted;  // For each rank.
  };
  // Sends or recvs that wait: by receiver, tag, name, collective, sender and id.
  using Place = std::tuple<int, int32_t, std::string, Collective, int, uint64_t>;

  static Place PlaceOf(int rank, const Submission& submission, uint64_t id);
  Match AddPairwise(int rank, const Submission& submission, absl::FunctionRef<Pending*()> create);

  const int ranks_;
  absl::flat_hash_map<std::string, Line> lines_;
  absl::btree_map<Place, Pending*> unmet_;
};

}  // namespace gradweld
