#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/core/route.h"

namespace gradweld {

// The piece of a shard's slice that falls into one chunk.
struct Part {
  int slice;      // Index in the shard.
  int tensor;     // Index in the Route.
  int64_t begin;  // In elements, from the start of the tensor.
  int64_t count;
};

// Cuts a shard into the chunks that cross a Link one at a time. Both ends of the Link make the
// same cuts, so tensor bytes need no headers.
class Chunks {
 public:
  // Leaves out tensors whose `active` flag is 0. A chunk's parts, each padded, come to at most
  // `limit` elements, which must be a block or more. Tensors go by their `turn`, if that is given.
  Chunks(const Shard& shard, std::span<const uint8_t> active, int64_t limit,
         std::span<const int32_t> turn = {});

  // Moves to the next chunk. Returns false after the last.
  bool Next();
  const std::vector<Part>& parts() const { return parts_; }
  bool is_last() const { return place_ == std::ssize(shard_); }
  uint32_t number() const { return number_; }

 private:
  const Shard& shard_;
  std::span<const uint8_t> active_;
  int64_t limit_;
  uint32_t number_ = 0;
  std::vector<int> order_;  // Of the slices. Empty for that of the shard.
  int place_ = 0;
  int64_t taken_ = 0;
  std::vector<Part> parts_;
};

}  // namespace gradweld
