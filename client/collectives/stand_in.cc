#include "client/collectives/stand_in.h"

namespace gradweld {

absl::StatusOr<StandIn> StandIn::For(Tensor& tensor, bool read, bool written) {
  StandIn result;
  GW_ASSIGN(const auto device, Device::Open(tensor.device));
  GW_ASSIGN(result.copy_, device->AllocateBriefly(tensor.spec.bytes()));
  result.read_ = read;
  result.written_ = written;
  result.original_ = std::exchange(tensor, {tensor.spec, result.copy_.data(), tensor.device});
  return result;
}

absl::Status StandIn::Move(Copier& copier, bool packs) const {
  GW_ASSIGN(Device* const device, copier.Use(original_.device));
  if (original_.strides.empty()) return device->Copy(copy_.data(), original_.data, copy_.size());
  const int64_t size = SizeOf(original_.spec.dtype);
  return device->CopyStrided(
      {copy_.data(), original_.data,
       StridedCopy::DimensionsOf(original_.spec.shape, original_.strides, size), size, packs});
}

}  // namespace gradweld
