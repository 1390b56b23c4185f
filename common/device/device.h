#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/core/buffer.h"
#include "common/core/status.h"
#include "common/device/checksum.h"
#include "common/device/strided_copy.h"

namespace gradweld {

struct DeviceId {
  // The numbers are those of gradweld.v1.DeviceKind.
  enum Kind : uint8_t { kCpu = 0, kCuda = 1 };

  // Takes "cpu", "cuda" or "cuda:N", in any letter case.
  static absl::StatusOr<DeviceId> Parse(const std::string& text);
  std::string ToString() const;
  bool operator==(const DeviceId&) const = default;

  Kind kind = kCpu;
  int index = 0;
};

struct MemoryInfo {
  int64_t total = 0;
  int64_t free = 0;
};

// Says, without waiting, whether a device has got to a point in a queue.
using Marker = std::function<absl::StatusOr<bool>()>;

// How often a Stream with nothing else to do looks at a Marker or a Ticket.
inline constexpr std::chrono::microseconds kGpuPollInterval(50);

// A point in a Device's own queue. Later ones are greater.
using Ticket = uint64_t;

// A processor's memory, and one ordered queue of work on it. On a GPU the queue is a CUDA stream;
// on the CPU everything happens at once. Not thread-safe.
class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(DeviceId id);
  // The GPU on which this thread has a context, if any.
  static std::optional<DeviceId> GpuInUse();
  virtual ~Device() = default;

  virtual DeviceId id() const = 0;
  virtual absl::StatusOr<MemoryInfo> Memory() = 0;

  // Zeroed memory on the device, ready for use from any queue.
  virtual absl::StatusOr<Buffer> Allocate(int64_t size) = 0;
  // Likewise for one operation: it is not zeroed, and freeing it waits for nothing.
  virtual absl::StatusOr<Buffer> AllocateBriefly(int64_t size) = 0;
  // Zeroed host memory that the device copies to and from at full speed, and that its kernels can
  // write.
  virtual absl::StatusOr<Buffer> AllocateStaging(int64_t size) = 0;
  // Makes other host memory like that, for as long as the result lives.
  virtual absl::StatusOr<Buffer> Pin(Bytes memory) = 0;
  // Waits for no queue. Thread-safe, as are the allocations.
  virtual absl::Status ZeroNow(std::byte* data, int64_t size) = 0;

  // A name for one whole allocation, by which a process on this host can Import it.
  virtual absl::StatusOr<std::string> Export(const Buffer& /*memory*/) { return NotShared(); }
  virtual absl::StatusOr<Buffer> Import(const std::string& /*name*/, int64_t /*size*/) {
    return NotShared();
  }

  // Queues later work on the caller's CUDA stream, behind all earlier work.
  virtual absl::Status Adopt(uint64_t cuda_stream) = 0;
  // Queues later work on a CUDA stream of its own, which waits for no other.
  virtual absl::Status StepAside() = 0;
  // A CUDA stream that is not the trainer's, and lasts as long as the process.
  virtual absl::StatusOr<uint64_t> LastingQueue() { return 0; }
  // Marks the end of what is now queued on a caller's CUDA stream. Thread-safe.
  virtual absl::StatusOr<Marker> Mark(uint64_t cuda_stream) const = 0;
  // Likewise for its own queue.
  virtual absl::StatusOr<Marker> MarkOwn() const = 0;
  // Cheaper, for polling from many threads: the queue writes each Ticket where the host sees it.
  virtual absl::StatusOr<Ticket> Signal() { return 0; }
  virtual bool Passed(Ticket /*ticket*/) const { return true; }
  // A queue that has failed passes nothing more.
  virtual absl::Status Health() const { return absl::OkStatus(); }

  // Queues a copy. Either side may be host or device memory.
  virtual absl::Status Copy(void* to, const void* from, int64_t size) = 0;
  // The host memory among these must be pinned.
  virtual absl::Status CopyAll(std::span<const CopyRow> rows) = 0;
  virtual absl::Status CopyStrided(const StridedCopy& copy) = 0;
  // Queues checksums. All of the rows' pointers are to device memory.
  virtual absl::Status AddChecksums(std::span<const ChecksumRow> rows) = 0;
  virtual absl::Status Synchronize() = 0;

  absl::Status CopyNow(void* to, const void* from, int64_t size) {
    GW_TRY(Copy(to, from, size));
    return Synchronize();
  }

 private:
  static absl::Status NotShared() {
    return absl::UnimplementedError("only a GPU's memory is shared");
  }
};

// Zeroed host memory on huge pages, which costs nothing until it is touched and is not inherited
// by forked processes.
absl::StatusOr<Buffer> AllocateHost(int64_t size);

}  // namespace gradweld
