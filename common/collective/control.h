#pragma once

// What is said about collectives. Lane 0 of a job is its lead, and has a control Link to each rank:
//
//   rank -> lead   Upward: new operations, and which the rank now waits for
//   lead -> rank   Downward: an Outcome for an operation that is refused or has run inline, or else
//                  one Order for each of its slices
//   rank -> lane   for each Order, on each bulk Link that the rank sends on: a Header, then bytes
//   lane -> rank   bytes
//   rank -> lead   Upward: which Orders the rank has finished
//
// All ranks get Orders in one sequence, and every Link carries them in that sequence.

#include <cstdint>
#include <string>
#include <vector>

#include "common/collective/collective.h"
#include "common/core/archive.h"

namespace gradweld {

inline constexpr size_t kMaxOperationName = 1024;
inline constexpr size_t kMaxUnfinishedOperations = 1 << 20;  // For each rank.
// A message takes no more operations once it is this long.
inline constexpr size_t kBatchBytes = 1 << 20;
// The most that an inline operation may have as inputs or outputs on one rank.
inline constexpr int64_t kMaxInlineBytes = 32 << 10;

struct Submission {
  uint64_t token = 0;  // The rank's own number for it.
  std::string name;
  int32_t priority = 0;
  double timeout_seconds = 0;
  Signature signature;
  std::string defect;  // What the rank found wrong with it, if anything.
  bool waited = false;
  // For one that the rank held back: fusion was enabled when it was submitted, or flushed since.
  bool accepted = false;
  bool flushed = false;
  double held_seconds = 0;  // How long it was held back, which counts towards its timeout.
  // If every rank attaches its inputs, the lead runs the operation itself, in one round trip.
  bool attached = false;
  std::string inputs;

  void Fields(auto& archive) {
    archive(token, name, priority, timeout_seconds, signature, defect, waited, accepted, flushed,
            held_seconds, attached, inputs);
  }
};

struct Upward {
  std::vector<Submission> submissions;
  std::vector<uint64_t> waited;       // Tokens.
  std::vector<uint64_t> finished;     // Orders.
  std::vector<std::string> requests;  // Each a gradweld.v1.FusionRequest.

  bool empty() const {
    return submissions.empty() && waited.empty() && finished.empty() && requests.empty();
  }
  void Fields(auto& archive) { archive(submissions, waited, finished, requests); }
};

struct Outcome {
  uint64_t token = 0;
  int32_t code = 0;     // An absl::StatusCode.
  std::string content;  // The error's message, or the rank's outputs.
  int32_t source = 0;   // Of a recv.

  void Fields(auto& archive) { archive(token, code, content, source); }
};

struct Order {
  uint64_t id = 0;
  std::string route;              // A RouteCache's key.
  std::vector<uint64_t> tokens;   // For each of the Route's items.
  std::vector<uint64_t> tickets;  // For each lane: how many Orders it has had before.

  void Fields(auto& archive) { archive(id, route, tokens, tickets); }
};

struct Downward {
  std::vector<Outcome> outcomes;
  std::vector<Order> orders;
  std::vector<std::string> warnings;
  std::vector<std::string> replies;  // A gradweld.v1.FusionReply for each request.
  bool enabled = true;
  bool fuses = true;  // If so, a rank may keep submissions back for a moment to send them together.

  void Fields(auto& archive) { archive(outcomes, orders, warnings, replies, enabled, fuses); }
};

struct Header {
  uint64_t ticket = 0;
  std::string route;  // Only from the lane's announcer.

  void Fields(auto& archive) { archive(ticket, route); }
};

}  // namespace gradweld
