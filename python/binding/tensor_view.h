#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <span>

#include "common/core/route.h"
#include "common/device/device.h"

namespace gradweld::python {

// A torch tensor's address and layout, read through DLPack, so that nothing links to libtorch.
// Valid until Python code next runs.
class TensorView {
 public:
  // Raises what torch raises for a tensor that has no plain storage.
  explicit TensorView(nanobind::handle tensor);

  std::byte* data() const { return static_cast<std::byte*>(tensor_.data) + tensor_.byte_offset; }
  std::span<const int64_t> shape() const { return {tensor_.shape, tensor_.shape + tensor_.ndim}; }
  int64_t element_bytes() const { return tensor_.dtype.bits / 8; }
  // Nothing unless it is one of the floating-point types that the kernels take.
  std::optional<DType> dtype() const;

  bool IsOn(DeviceId device) const;
  bool IsContiguous() const;
  bool Matches(const TensorSpec& spec) const;

 private:
  nanobind::dlpack::dltensor tensor_;
  nanobind::object owner_;
};

}  // namespace gradweld::python
