#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "common/core/chunks.h"
#include "common/core/lent_state.h"
#include "common/device/arena.h"
#include "worker/kernels/decision.h"

namespace gradweld {

// Where one slice's state is, in device memory. What it does not have is null.
struct SliceState {
  SliceHeader* header = nullptr;
  std::array<std::byte*, kPlanes> planes{};
  std::byte* sum = nullptr;
  int64_t begin = 0;
  int64_t element_bytes = 0;
};

// The optimizer state of one shard. It starts at zero. Copies share the state.
class ShardStore {
 public:
  // What Extend would allocate.
  int64_t BytesToExtend(const RouteSpec& spec, const Shard& shard) const;

  // A store for `shard`, which must begin with this store's slices. Their state is shared. With
  // RouteSpec::whole_planes its planes are those of `whole`, a store whose slice t is tensor t.
  absl::StatusOr<ShardStore> Extend(const RouteSpec& spec, const Shard& shard,
                                    Arena::Account& memory,
                                    const ShardStore* whole = nullptr) const;

  const SliceState& slice(int index) const { return slices_[index]; }
  int64_t bytes() const;
  // The state of a slice with `count` elements.
  LentState Lend(int slice, int64_t count) const;

  // These queue copies between the state and host memory.
  absl::Status Read(Device& device, int plane, const Part& part, void* to) const;
  absl::Status Write(Device& device, int plane, const Part& part, const void* from) const;
  absl::Status ReadSteps(Device& device, int slice, int64_t* to) const;
  absl::Status WriteSteps(Device& device, int slice, int64_t steps) const;

  // A part's place in one of its slice's planes, or in its sum.
  std::byte* At(std::byte* plane, const Part& part) const {
    const SliceState& state = slices_[part.slice];
    return plane == nullptr ? nullptr : plane + (part.begin - state.begin) * state.element_bytes;
  }
  int64_t BytesOf(const Part& part) const { return part.count * slices_[part.slice].element_bytes; }

 private:
  std::vector<SliceState> slices_;
  std::vector<Buffer> buffers_;
};

}  // namespace gradweld
