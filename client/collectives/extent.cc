#include "client/collectives/extent.h"

#include <cstring>

namespace gradweld {

void Extent::Append(Piece piece) {
  if (piece.size == 0) return;
  const int64_t end = size() + piece.size;
  if (!entries_.empty()) {
    Piece& last = entries_.back().piece;
    // Two allocations on a GPU may touch, but one copy cannot span them.
    if (last.data + last.size == piece.data && last.device.kind == DeviceId::kCpu &&
        piece.device.kind == DeviceId::kCpu) {
      last.size += piece.size;
      entries_.back().end = end;
      return;
    }
  }
  entries_.push_back({piece, end});
}

Extent::Piece Extent::At(int64_t offset, int64_t limit) const {
  const auto* entry = std::ranges::upper_bound(entries_, offset, {}, &Entry::end);
  if (entry == entries_.end()) return {};
  const int64_t left = entry->end - offset;
  return {entry->piece.data + entry->piece.size - left, std::min(left, limit), entry->piece.device};
}

absl::Status Copier::Copy(const Extent& to, int64_t to_offset, const Extent& from,
                          int64_t from_offset, int64_t size) {
  for (int64_t done = 0; done < size;) {
    const Extent::Piece source = from.At(from_offset + done, size - done);
    const Extent::Piece sink = to.At(to_offset + done, source.size);
    if (sink.size == 0) return absl::InternalError("a route reaches past a tensor's end");
    done += sink.size;
    if (sink.data == source.data) continue;
    const DeviceId id = sink.device.kind == DeviceId::kCpu ? source.device : sink.device;
    if (id.kind == DeviceId::kCpu) {
      std::memcpy(sink.data, source.data, sink.size);
      continue;
    }
    GW_ASSIGN(Device* const gpu, Use(id));
    GW_TRY(gpu->Copy(sink.data, source.data, sink.size));
  }
  return absl::OkStatus();
}

absl::StatusOr<Device*> Copier::Use(DeviceId id) {
  const bool on_gpu = id.kind != DeviceId::kCpu;
  if (on_gpu ? !gpus_.contains(id.index) : host_ == nullptr) {
    GW_ASSIGN(auto device, Device::Open(id));
    GW_TRY(device->StepAside());
    (on_gpu ? gpus_[id.index] : host_).swap(device);
  }
  unfinished_ = unfinished_ || on_gpu;
  return (on_gpu ? gpus_[id.index] : host_).get();
}

absl::Status Copier::Finish() {
  if (!std::exchange(unfinished_, false)) return absl::OkStatus();
  for (const auto& [index, gpu] : gpus_) GW_TRY(gpu->Synchronize());
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> Copier::Staging() {
  if (!gpus_.empty() && !std::exchange(pinned_, true)) {
    GW_ASSIGN(staging_, gpus_.begin()->second->AllocateStaging(staging_bytes_));
  } else if (staging_.size() == 0) {
    GW_ASSIGN(staging_, AllocateHost(staging_bytes_));
  }
  return staging_.data();
}

}  // namespace gradweld
