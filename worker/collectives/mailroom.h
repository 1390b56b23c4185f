#pragma once

#include <deque>
#include <vector>

#include "common/collective/control.h"

namespace gradweld {

// What the lead has yet to tell each rank, in messages of a bounded size.
class Mailroom {
 public:
  explicit Mailroom(int ranks) : boxes_(ranks) {}

  // The message in which about `bytes` more go to the rank.
  Downward& To(int rank, size_t bytes = 0) {
    Box& box = boxes_[rank];
    if (box.closed) box.messages.clear();
    if (box.messages.empty() || box.last_bytes >= kBatchBytes) {
      box.messages.emplace_back();
      box.last_bytes = 0;
    }
    box.last_bytes += bytes + kCacheLine;
    return box.messages.back();
  }

  void Conclude(int rank, Outcome outcome) {
    To(rank, outcome.content.size()).outcomes.push_back(std::move(outcome));
  }

  // From now on the rank's mail is thrown away.
  void Close(int rank) { boxes_[rank].closed = true; }

  bool Has(int rank) const { return !boxes_[rank].messages.empty(); }

  Downward Take(int rank) {
    Downward message = std::move(boxes_[rank].messages.front());
    boxes_[rank].messages.pop_front();
    return message;
  }

 private:
  struct Box {
    std::deque<Downward> messages;
    size_t last_bytes = 0;
    bool closed = false;
  };

  std::vector<Box> boxes_;
};

}  // namespace gradweld
