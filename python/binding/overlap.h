#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "python/binding/session.h"

namespace gradweld::python {

// Keeps tensors alive while they are shipped or updated in the background.
class Overlap {
 public:
  explicit Overlap(SharedSession& session) : session_(session) {}
  ~Overlap();

  void Offer(std::shared_ptr<const Route> route, int tensor, std::byte* data, nb::object gradient,
             uint64_t cuda_stream);
  // Starts a bucket if one is full, or with `all` whatever is on offer. Blocks if shipping has
  // fallen far behind, or with `wait` until it is done or needs another rank.
  void Flush(bool all, bool wait);
  // Ships everything, on every rank.
  void Settle(const std::shared_ptr<const Route>& route);

  // Lets an accepted step go on in the background.
  void Follow(Handle step, std::vector<nb::object> tensors);
  // These raise that step's error. The first returns whether all of it is done.
  bool AwaitWeights(int tensor);
  void AwaitStep();

 private:
  void CatchUp(Client& client, size_t allowed);

  SharedSession& session_;
  std::unordered_map<uint64_t, nb::object> gradients_;  // By the Shipper's numbers.
  std::optional<Handle> step_;
  std::vector<nb::object> step_tensors_;
};

}  // namespace gradweld::python
