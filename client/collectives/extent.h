#pragma once

#include <algorithm>
#include <map>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "common/device/device.h"

namespace gradweld {

// Pieces of memory, on any devices, that count as one run of bytes.
class Extent {
 public:
  struct Piece {
    std::byte* data = nullptr;
    int64_t size = 0;
    DeviceId device;
  };

  Extent() = default;
  explicit Extent(Piece piece) { Append(piece); }

  void Append(Piece piece);
  int64_t size() const { return entries_.empty() ? 0 : entries_.back().end; }

  // The longest piece that starts at `offset` and has at most `limit` bytes.
  Piece At(int64_t offset, int64_t limit) const;
  // Null unless the range is in one piece of host memory.
  std::byte* HostAddress(int64_t offset, int64_t size) const {
    const Piece piece = At(offset, size);
    return piece.size == size && piece.device.kind == DeviceId::kCpu ? piece.data : nullptr;
  }

 private:
  struct Entry {
    Piece piece;
    int64_t end = 0;
  };

  absl::InlinedVector<Entry, 1> entries_;
};

// Copies between Extents. A GPU's part is done on a CUDA stream of its own, so that it waits for
// nothing that the trainer has queued since. Not thread-safe.
class Copier {
 public:
  explicit Copier(int64_t staging_bytes = 0) : staging_bytes_(staging_bytes) {}

  absl::Status Copy(const Extent& to, int64_t to_offset, const Extent& from, int64_t from_offset,
                    int64_t size);
  // For other work, which Finish waits for too.
  absl::StatusOr<Device*> Use(DeviceId id);
  // Waits for the copies so far.
  absl::Status Finish();

  // Host memory of the size given at construction. It is pinned once a GPU has been met.
  absl::StatusOr<std::byte*> Staging();

 private:
  const int64_t staging_bytes_;
  std::map<int, std::unique_ptr<Device>> gpus_;
  std::unique_ptr<Device> host_;
  bool unfinished_ = false;
  Buffer staging_;
  bool pinned_ = false;
};

}  // namespace gradweld
