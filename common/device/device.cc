#include "common/device/device.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/core/text.h"
#include "common/device/host.h"

#ifdef GRADWELD_CUDA
#include "common/device/cuda_device.h"
#endif

namespace gradweld {
namespace {

constexpr int64_t kHugePage = 2 << 20;

class CpuDevice final : public Device {
 public:
  DeviceId id() const override { return {}; }
  absl::StatusOr<MemoryInfo> Memory() override { return HostMemory(); }
  absl::StatusOr<Buffer> Allocate(int64_t size) override { return AllocateHost(size); }
  absl::StatusOr<Buffer> AllocateStaging(int64_t size) override { return AllocateHost(size); }
  absl::Status Adopt(uint64_t /*cuda_stream*/) override { return absl::OkStatus(); }
  absl::Status StepAside() override { return absl::OkStatus(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }

  absl::StatusOr<Marker> Mark(uint64_t /*cuda_stream*/) const override {
    return [] { return true; };
  }

  absl::StatusOr<Marker> MarkOwn() const override { return Mark(0); }

  absl::StatusOr<Buffer> Pin(Bytes memory) override {
    return Buffer(memory.data(), std::ssize(memory), [](std::byte* /*memory*/) {});
  }

  absl::Status ZeroNow(std::byte* data, int64_t size) override {
    std::memset(data, 0, size);
    return absl::OkStatus();
  }

  absl::Status CopyAll(std::span<const CopyRow> rows) override {
    for (const CopyRow& row : rows) GW_TRY(Copy(row.to, row.from, row.size));
    return absl::OkStatus();
  }

  absl::StatusOr<Buffer> AllocateBriefly(int64_t size) override {
    void* const small = size < kHugePage ? std::malloc(size) : nullptr;
    if (small == nullptr) return AllocateHost(size);
    return Buffer(small, size, std::free);
  }

  absl::Status CopyStrided(const StridedCopy& copy) override {
    copy.RunOnHost();
    return absl::OkStatus();
  }

  absl::Status AddChecksums(std::span<const ChecksumRow> rows) override {
    for (const ChecksumRow& row : rows) *row.total += HostChecksum(row.data, row.size);
    return absl::OkStatus();
  }

  absl::Status Copy(void* to, const void* from, int64_t size) override {
    if (to != from) std::memcpy(to, from, size);
    return absl::OkStatus();
  }
};

}  // namespace

absl::StatusOr<DeviceId> DeviceId::Parse(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  if (lower == "cpu") return DeviceId{};
  DeviceId id{.kind = kCuda};
  absl::string_view index = lower;
  if (lower == "cuda" || (absl::ConsumePrefix(&index, "cuda:") &&
                          absl::SimpleAtoi(index, &id.index) && id.index >= 0)) {
    return id;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", Printable(text), "' is not a supported device. Use cpu or cuda:N."));
}

std::string DeviceId::ToString() const {
  return kind == kCpu ? "cpu" : absl::StrCat("cuda:", index);
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(DeviceId id) {
  if (id.kind == DeviceId::kCpu) return std::make_unique<CpuDevice>();
#ifdef GRADWELD_CUDA
  return CudaDevice::Open(id.index);
#else
  return absl::UnimplementedError(
      "this gradweld was built without CUDA. Put nvcc on PATH and build it again.");
#endif
}

std::optional<DeviceId> Device::GpuInUse() {
#ifdef GRADWELD_CUDA
  return CudaDevice::InUse();
#else
  return std::nullopt;
#endif
}

absl::StatusOr<Buffer> AllocateHost(int64_t size) {
  if (size == 0) return Buffer();
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot allocate ", FormatExactBytes(size), ": ", std::strerror(errno)));
  }
  madvise(data, size, MADV_HUGEPAGE);
  madvise(data, size, MADV_DONTFORK);
  return Buffer(data, size, [size](std::byte* mapping) { munmap(mapping, size); });
}

}  // namespace gradweld
