#include "common/transport/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace gradweld {

absl::StatusOr<Descriptor> Segment::Create(int64_t capacity) {
  Descriptor memory(memfd_create("gradweld-link", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (memory.get() < 0 || ftruncate(memory.get(), kGranule + 2 * capacity) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create shared memory");
  }
  return memory;
}

absl::StatusOr<Segment> Segment::Map(const Descriptor& memory, int64_t capacity) {
  const auto failure = [] { return absl::ErrnoToStatus(errno, "cannot map shared memory"); };
  const int64_t size = kGranule + 4 * capacity;
  void* base = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return failure();
  Segment segment;
  segment.capacity_ = capacity;
  segment.mapping_ = Buffer(base, size, [size](std::byte* mapping) { munmap(mapping, size); });

  // Short messages would otherwise each pay for a page fault.
  const int flags = MAP_SHARED | MAP_FIXED | (capacity <= 2 * kGranule ? MAP_POPULATE : 0);
  const auto place = [&](std::byte* at, int64_t length, int64_t offset) {
    return mmap(at, length, PROT_READ | PROT_WRITE, flags, memory.get(), offset) != MAP_FAILED;
  };
  if (!place(segment.mapping_.data(), kGranule, 0)) return failure();
  for (const int ring : {0, 1}) {
    std::byte* first = segment.At(ring, 0);
    const int64_t offset = kGranule + ring * capacity;
    if (!place(first, capacity, offset) || !place(first + capacity, capacity, offset)) {
      return failure();
    }
  }
  madvise(base, size, MADV_DONTFORK);
  return segment;
}

}  // namespace gradweld
