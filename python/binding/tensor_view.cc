#include "python/binding/tensor_view.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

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
    tensor_type = nb::object(torch.attr("Tensor")).release();
    const nb::object table =
        nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api") == 0) return;
    const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(table).data());
    if (api->major == 1) describe = api->describe;
  }

  static const Torch& Get() {
    static const Torch torch;
    return torch;
  }

  bool Owns(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) !=
           0;
  }

  nb::handle tensor_type;
  nb::handle to_capsule;
  decltype(ExchangeApi::describe) describe = nullptr;
};

// DLPack's code for each DType.
constexpr std::array<uint8_t, kDTypes.size()> kCodes{2, 4, 2, 1, 2, 0, 0, 0,  0,
                                                     1, 1, 1, 6, 5, 5, 5, 10, 12};

}  // namespace

bool TensorView::IsTorchs(nb::handle object) { return Torch::Get().Owns(object); }

nb::object TensorView::Unwrapped(nb::object tensor) {
  if (tensor.type().is(Torch::Get().tensor_type)) return tensor;
  static const nb::handle name = PyUnicode_InternFromString("trigger_wait");
  return nb::hasattr(tensor.type(), name) ? tensor.attr(name)() : tensor;
}

TensorView::TensorView(nb::handle tensor) {
  const Torch& torch = Torch::Get();
  if (!torch.Owns(tensor)) {
    if (!nb::try_cast(tensor, array_, /*convert=*/false)) {
      throw nb::type_error(
          absl::StrCat("expected a tensor or an array of numbers in native byte order, not this ",
                       nb::inst_name(tensor).c_str())
              .c_str());
    }
    tensor_ = {.data = const_cast<void*>(array_.data()),
               .device = {array_.device_type(), array_.device_id()},
               .ndim = static_cast<int32_t>(array_.ndim()),
               .dtype = array_.dtype(),
               .shape = const_cast<int64_t*>(array_.shape_ptr()),
               .strides = const_cast<int64_t*>(array_.stride_ptr())};
    nb::ndarray<> writable;
    read_only_ = !nb::try_cast(tensor, writable, /*convert=*/false);
  } else if (torch.describe == nullptr) {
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
  for (size_t i = 0; i < kCodes.size(); ++i) {
    if (tensor_.dtype.code == kCodes[i] && tensor_.dtype.bits == 8 * kDTypes[i].size) {
      return static_cast<DType>(i);
    }
  }
  return std::nullopt;
}

DeviceId TensorView::device() const {
  if (IsOn({})) return {};
  const DeviceId gpu{DeviceId::kCuda, tensor_.device.device_id};
  if (!IsOn(gpu)) throw nb::type_error("gradweld takes tensors on the CPU or on a CUDA device");
  return gpu;
}

bool TensorView::IsLazy(nb::handle tensor) const {
  static const nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  if (array_.is_valid()) return false;
  const bool complex = tensor_.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
  return nb::cast<bool>(tensor.attr(is_neg)()) ||
         (complex && nb::cast<bool>(tensor.attr(is_conj)()));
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
    if (tensor_.shape[i] != 1 && tensor_.strides[i] != expected)
      return std::ranges::count(shape(), 0) > 0;
    expected *= tensor_.shape[i];
  }
  return true;
}

bool TensorView::HasStrides(std::span<const int64_t> strides) const {
  int64_t contiguous = 1;
  for (int i = tensor_.ndim - 1; i >= 0; --i) {
    const int64_t own = tensor_.strides == nullptr ? contiguous : tensor_.strides[i];
    if (tensor_.shape[i] != 1 && own != strides[i]) return std::ranges::count(shape(), 0) > 0;
    contiguous *= tensor_.shape[i];
  }
  return true;
}

bool TensorView::Matches(const TensorSpec& spec) const {
  return dtype() == spec.dtype && std::ranges::equal(shape(), spec.shape);
}

}  // namespace gradweld::python
