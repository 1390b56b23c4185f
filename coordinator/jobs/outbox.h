#pragma once

#include <deque>
#include <utility>

#include "common/rpc/server.h"

namespace gradweld {

// What the coordinator's decisions want sent, in order. A peer's `end` command closes its stream.
class Outbox {
 public:
  using Letters = std::deque<std::pair<PeerId, v1::Command>>;

  // A new command for the caller to fill in.
  v1::Command& To(PeerId peer) { return letters_.emplace_back(peer, v1::Command()).second; }
  Letters Take() { return std::exchange(letters_, {}); }

 private:
  Letters letters_;
};

}  // namespace gradweld
