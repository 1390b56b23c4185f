#include "worker/state/shard_store.h"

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
      if (plane == kSumPlane ? !spec.keeps_sum : !spec.HasPlane(shard[i].tensor, plane)) continue;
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
                                              Device& device) const {
  GW_ASSIGN(const Buffer buffer, device.Allocate(BytesToExtend(spec, shard)));
  ShardStore store = *this;
  store.buffers_.push_back(buffer);
  for (size_t i = slices_.size(); i < shard.size(); ++i) {
    store.slices_.push_back({.header = buffer.as<SliceHeader>() + (i - slices_.size()),
                             .begin = shard[i].begin,
                             .element_bytes = spec.PlaneElementBytes(shard[i].tensor)});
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

absl::Status ShardStore::WriteSteps(Device& device, int slice, const int64_t* from) const {
  return device.Copy(&slices_[slice].header->steps, from, sizeof *from);
}

}  // namespace gradweld
