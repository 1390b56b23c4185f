#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <span>

#include "common/core/route.h"
#include "common/device/device.h"

namespace gradweld::python {

// A torch tensor's or NumPy array's address and layout, read through DLPack, so that nothing links
// to libtorch. Valid until Python code next runs.
class TensorView {
 public:
  // Raises what torch raises for a tensor that has no plain storage.
  explicit TensorView(nanobind::handle tensor);

  static bool IsTorchs(nanobind::handle object);
  // The tensor behind one that a functional collective has yet to deliver, or else the same object.
  static nanobind::object Unwrapped(nanobind::object tensor);

  std::byte* data() const { return static_cast<std::byte*>(tensor_.data) + tensor_.byte_offset; }
  std::span<const int64_t> shape() const { return {tensor_.shape, tensor_.shape + tensor_.ndim}; }
  int64_t element_bytes() const { return tensor_.dtype.bits * tensor_.dtype.lanes / 8; }
  // In elements. Only for one that is not contiguous.
  std::span<const int64_t> strides() const {
    return {tensor_.strides, tensor_.strides + tensor_.ndim};
  }
  bool read_only() const { return read_only_; }
  // Raises unless it is in host memory or on a CUDA device.
  DeviceId device() const;
  // Nothing for an unusual type.
  std::optional<DType> dtype() const;

  bool IsOn(DeviceId device) const;
  // Whether `tensor`, of which this is the view, stands for the conjugate or the negative of its
  // memory.
  bool IsLazy(nanobind::handle tensor) const;
  bool IsContiguous() const;
  // Whether its elements are where these strides, which must leave no gaps, would put them.
  bool HasStrides(std::span<const int64_t> strides) const;
  bool Matches(const TensorSpec& spec) const;

 private:
  nanobind::dlpack::dltensor tensor_;
  nanobind::object owner_;
  nanobind::ndarray<nanobind::ro> array_;
  bool read_only_ = false;
};

}  // namespace gradweld::python
