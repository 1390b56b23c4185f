#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "common/transport/tensor_link.h"

namespace gradweld {

// What a lane says of a rank whose Link has failed.
absl::Status LostRank(int rank, const absl::Status& cause);

// A lane's Links, one for each rank. A rank that is not connected has none.
class RankLinks {
 public:
  explicit RankLinks(int world_size) : links_(world_size), pending_(world_size) {}

  int size() const { return static_cast<int>(links_.size()); }
  TensorLink& operator[](int rank) const { return *links_[rank]; }
  void Set(int rank, TensorLink* link) { links_[rank] = link; }

  // The rank whose memory this lane can borrow, or -1.
  int Lender() const;
  // The most elements that a chunk may have, with every Link's window in mind.
  int64_t ChunkLimit(int64_t element_bytes) const;

  void MoveTo(Stream& stream) const;
  Task Flush();

  // Repeats `attempt(rank)` until it has returned true once for each rank, so that no rank waits
  // for another. Fails when the Link of a rank that is not yet done fails. It also fails, without
  // another attempt, when that of `lender` does, whose borrowed memory may then be gone.
  Task ForAll(absl::FunctionRef<bool(int rank)> attempt, int lender = -1);

 private:
  std::vector<TensorLink*> links_;
  std::vector<int> pending_;
};

// The most elements in a chunk whose gradients and weights fit `link`'s window.
int64_t ChunkLimitOf(const Link& link, int64_t element_bytes);

}  // namespace gradweld
