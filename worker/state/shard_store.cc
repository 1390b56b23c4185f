#include "worker/state/shard_store.h"

#include <algorithm>
#include <cstddef>

namespace gradweld {
namespace {

constexpr int kSumPlane = kPlanes;
// What a GPU's warp loads at once. Planes that straddle this boundary are several percent slower.
constexpr int64_t kWarpBytes = 512;

// Lays out the state of slices from `first` on: their headers, then each plane of all of them in
// turn, so that a run of small tensors is still one stream through memory for each plane. Calls
// `place(slice, plane, offset)`, and returns the size.
template <class Place>
int64_t LayOut(const RouteSpec& spec, const Shard& shard, size_t first, Place place) {
  constexpr int64_t kAlignment = kPaddingElements * sizeof(float);
  int64_t at =
      RoundUp(static_cast<int64_t>((shard.size() - first) * sizeof(SliceHeader)), kAlignment);
  for (int plane = 0; plane <= kSumPlane; ++plane) {
    for (size_t i = first; i < shard.size(); ++i) {
      const bool is_own = plane == kSumPlane
                              ? spec.keeps_sum
                              : !spec.whole_planes && spec.HasPlane(shard[i].tensor, plane);
      if (!is_own) continue;
      if (shard[i].count >= kBlockElements) at = RoundUp(at, kWarpBytes);
      place(i, plane, at);
      at += RoundUp(shard[i].count, kPaddingElements) * spec.PlaneElementBytes(shard[i].tensor);
    }
  }
  return at;
}

}  // namespace

int64_t ShardStore::BytesToExtend(const RouteSpec& spec, const Shard& shard) const {
  return LayOut(spec, shard, slices_.size(), [](size_t, int, int64_t) {});
}

absl::StatusOr<ShardStore> ShardStore::Extend(const RouteSpec& spec, const Shard& shard,
                                              Arena::Account& memory,
                                              const ShardStore* whole) const {
  GW_ASSIGN(const Buffer buffer, memory.Allocate(BytesToExtend(spec, shard)));
  ShardStore store = *this;
  store.buffers_.push_back(buffer);
  for (size_t i = slices_.size(); i < shard.size(); ++i) {
    store.slices_.push_back({.header = buffer.as<SliceHeader>() + (i - slices_.size()),
                             .begin = shard[i].begin,
                             .element_bytes = spec.PlaneElementBytes(shard[i].tensor)});
    for (int plane = 0; spec.whole_planes && plane < kPlanes; ++plane) {
      const Part part{.slice = shard[i].tensor, .begin = shard[i].begin};
      store.slices_[i].planes[plane] = whole->At(whole->slice(part.slice).planes[plane], part);
    }
  }
  LayOut(spec, shard, slices_.size(), [&](size_t i, int plane, int64_t offset) {
    SliceState& state = store.slices_[i];
    (plane == kSumPlane ? state.sum : state.planes[plane]) = buffer.data() + offset;
  });
  return store;
}

int64_t ShardStore::bytes() const {
  int64_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer.size();
  return total;
}

LentState ShardStore::Lend(int slice, int64_t count) const {
  const auto lend = [&](void* data, int64_t size) {
    auto* const first = static_cast<std::byte*>(data);
    const auto owner = std::ranges::find_if(buffers_, [&](auto& it) { return it.Contains(first); });
    return owner == buffers_.end() ? Buffer() : owner->Part(first, size);
  };
  const SliceState& state = slices_[slice];
  LentState lent{.steps = lend(&state.header->shown_steps, sizeof(float))};
  for (int plane = 0; plane < kPlanes; ++plane) {
    lent.planes[plane] = lend(state.planes[plane], count * state.element_bytes);
  }
  return lent;
}

absl::Status ShardStore::Read(Device& device, int plane, const Part& part, void* to) const {
  return device.Copy(to, At(slices_[part.slice].planes[plane], part), BytesOf(part));
}

absl::Status ShardStore::Write(Device& device, int plane, const Part& part,
                               const void* from) const {
  return device.Copy(At(slices_[part.slice].planes[plane], part), from, BytesOf(part));
}

absl::Status ShardStore::ReadSteps(Device& device, int slice, int64_t* to) const {
  return device.Copy(to, &slices_[slice].header->steps, sizeof *to);
}

absl::Status ShardStore::WriteSteps(Device& device, int slice, int64_t steps) const {
  // A copy from memory that is not pinned has read it by the time it returns.
  const SliceHeader header{.steps = steps,
                           .shown_steps = static_cast<float>(std::max<int64_t>(steps, 0))};
  return device.Copy(slices_[slice].header, &header, offsetof(SliceHeader, skipped));
}

}  // namespace gradweld
