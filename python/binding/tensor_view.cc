#include "python/binding/tensor_view.h"

#include <algorithm>

namespace gradweld::python {
namespace {

namespace nb = nanobind;

// The start of DLPack 1's DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  void* older;
  void* unused[3];
  int (*describe)(void* object, nb::dlpack::dltensor* out);
};

// PyTorch before 2.10 has no such table, and takes ten times as long to make a capsule instead.
struct Torch {
  Torch() {
    const nb::module_ torch = nb::module_::import_("torch");
    to_capsule = nb::object(torch.attr("utils").attr("dlpack").attr("to_dlpack")).release();
    const nb::object table =
        nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api") == 0) return;
    const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(table).data());
    if (api->major == 1) describe = api->describe;
  }

  nb::handle to_capsule;
  decltype(ExchangeApi::describe) describe = nullptr;
};

}  // namespace

TensorView::TensorView(nb::handle tensor) {
  static const Torch torch;
  if (torch.describe == nullptr) {
    owner_ = torch.to_capsule(tensor);
    tensor_ = *static_cast<nb::dlpack::dltensor*>(nb::borrow<nb::capsule>(owner_).data());
  } else if (torch.describe(tensor.ptr(), &tensor_) != 0) {
    throw nb::python_error();
  }
  if (tensor_.data == nullptr && std::ranges::count(shape(), 0) == 0) {
    throw nb::type_error(
        "gradweld needs tensors that hold their own data, which a DTensor or a "
        "fake tensor does not");
  }
}

std::optional<DType> TensorView::dtype() const {
  if (tensor_.dtype == nb::dtype<float>()) return DType::kFloat32;
  if (tensor_.dtype.bits != 16) return std::nullopt;
  const auto code = static_cast<nb::dlpack::dtype_code>(tensor_.dtype.code);
  if (code == nb::dlpack::dtype_code::Bfloat) return DType::kBFloat16;
  if (code == nb::dlpack::dtype_code::Float) return DType::kFloat16;
  return std::nullopt;
}

bool TensorView::IsOn(DeviceId device) const {
  const int32_t type = tensor_.device.device_type;
  if (device.kind == DeviceId::kCuda) {
    return type == nb::device::cuda::value && tensor_.device.device_id == device.index;
  }
  return type == nb::device::cpu::value || type == nb::device::cuda_host::value;
}

bool TensorView::IsContiguous() const {
  int64_t expected = 1;
  for (int i = tensor_.ndim - 1; tensor_.strides != nullptr && i >= 0; --i) {
    if (tensor_.shape[i] != 1 && tensor_.strides[i] != expected) return false;
    expected *= tensor_.shape[i];
  }
  return true;
}

bool TensorView::Matches(const TensorSpec& spec) const {
  return dtype() == spec.dtype && std::ranges::equal(shape(), spec.shape);
}

}  // namespace gradweld::python
