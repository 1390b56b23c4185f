#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "common/collective/control.h"
#include "common/collective/fusion_buffer.h"

namespace gradweld {

// One rank's side of an operation.
struct Party {
  int rank = 0;
  Submission submission;
};

struct SealedGroup {
  uint64_t id = 0;
  SealReason reason = SealReason::kFlush;
  int64_t bytes = 0;
};

// An operation at the lead, from its first submission until it is under way.
struct Pending {
  // The first party's, until all have come.
  const Submission& first() const { return parties.front().submission; }
  std::string title() const { return Title(first().signature.collective, first().name); }
  // Whether the lead has all that it needs to run it itself.
  bool runs_inline() const { return bytes == 0 || attached; }

  uint64_t id = 0;
  absl::Time submitted;
  absl::InlinedVector<Party, 2> parties;  // Once ready: by rank, or the sender first.
  absl::Status refusal;                   // What ranks that have yet to come will be told.
  bool flushed = false;

  // Of the ranks that wait for it, the one that will give up first.
  struct Vigil {
    int rank = 0;
    absl::Time since;
    absl::Duration timeout;
    absl::Duration next_warning;
  };
  std::optional<Vigil> vigil;

  // The rest is set once every rank has come and they agree.
  bool ready = false;
  bool attached = false;
  int32_t priority = 0;  // The most urgent of the ranks'.
  Pattern pattern;
  int64_t bytes = 0;
  std::optional<int64_t> offset;
  std::optional<SealedGroup> group;
  bool released = false;  // Fusion has let it go.
};

using PendingById = absl::btree_map<uint64_t, std::unique_ptr<Pending>>;

}  // namespace gradweld
