#include "python/binding/parameter_reader.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <type_traits>

#include "python/binding/tensor_view.h"

namespace gradweld::python {

GroupOptions OptionsOf(const nb::dict& group) {
  if (nb::bool_(group.get("differentiable", nb::none()))) {
    nb::module_::import_("gradweld._tensors").attr("refuse_differentiable")();
  }
  GroupOptions options;
  GroupOptions::ForEach([&](const std::string_view name, auto member) {
    using T = std::remove_reference_t<decltype(options.*member)>;
    nb::object value = group.get(name.starts_with("beta") ? "betas" : name.data(), nb::none());
    if (value.is_none()) return;
    if (name.starts_with("beta")) value = value[nb::int_(name.back() - '1')];
    options.*member =
        static_cast<T>(std::conditional_t<std::is_same_v<T, bool>, nb::bool_, nb::float_>(value));
  });
  return options;
}

void ParameterReader::Append(nb::handle parameter, bool complex, std::vector<int64_t> strides) {
  index_[parameter.ptr()] = static_cast<int>(slots_.size());
  slots_.push_back({parameter, complex, std::move(strides)});
}

bool ParameterReader::Read(const nb::list& groups, const RouteSpec& spec, bool checked,
                           GroupReading& reading) {
  StepRequest& request = reading.request;
  request.group_of.assign(slots_.size(), -1);
  request.weights.assign(slots_.size(), nullptr);
  request.gradients.assign(slots_.size(), nullptr);
  reading.keep_alive.reserve(slots_.size());
  int next = 0;  // Parameters nearly always come in the Route's order.
  for (const nb::handle group : groups) {
    const auto group_index = static_cast<int32_t>(request.groups.size());
    const int moments =
        MomentsNeeded(spec.rule, request.groups.emplace_back(OptionsOf(nb::cast<nb::dict>(group))));
    for (const nb::handle parameter : nb::list(group["params"])) {
      if (next >= std::ssize(slots_) || !slots_[next].parameter.is(parameter)) {
        const auto found = index_.find(parameter.ptr());
        if (found == index_.end()) {
          if (IsTrained(parameter)) return false;
          continue;
        }
        next = found->second;
      }
      const int index = next++;
      if (request.group_of[index] >= 0) continue;  // Listed twice.
      request.group_of[index] = group_index;
      const TensorSpec& tensor = spec.tensors[index];
      if (moments > tensor.moments || !ReadWeight(index, tensor, checked, reading)) return false;
      if (request.shipped) {
        reading.keep_alive.push_back(nb::borrow(parameter));
      } else if (!request.idle) {
        std::tie(request.gradients[index], reading.keep_alive.emplace_back()) =
            ReadGradient(index, tensor);
      }
    }
  }
  request.edited = edited_;
  if (request.shipped) group_of_ = request.group_of;
  return true;
}

int ParameterReader::IndexOf(nb::handle parameter) const {
  const auto found = index_.find(parameter.ptr());
  return found == index_.end() ? -1 : found->second;
}

bool ParameterReader::WasEdited(Slot& slot) const {
  // A tensor that was made in inference mode has no version.
  const auto version = nb::cast<int64_t>(nb::getattr(slot.parameter, version_, nb::int_(-1)));
  return std::exchange(slot.version, version) != version;
}

bool ParameterReader::IsOrdinary(nb::handle tensor) const {
  return tensor.type().is(parameter_type_) || tensor.type().is(tensor_type_);
}

bool ParameterReader::IsTrained(nb::handle parameter) const {
  if (!IsOrdinary(parameter)) return nb::cast<bool>(helpers_.attr("is_trained")(parameter));
  return nb::cast<bool>(parameter.attr(requires_grad_)) || !parameter.attr(grad_).is_none();
}

bool ParameterReader::ReadWeight(int index, const TensorSpec& spec, bool checked,
                                 GroupReading& reading) {
  Slot& slot = slots_[index];
  nb::handle tensor = slot.parameter;
  if (slot.complex || !IsOrdinary(tensor)) tensor = reading.keep_alive.emplace_back(plain_(tensor));
  const TensorView weight(tensor);
  if (!weight.Matches(spec) || (weight.data() != slot.address && !checked)) return false;
  if (has_peers_ && (WasEdited(slot) || checked)) edited_ = true;
  slot.address = reading.request.weights[index] = weight.data();
  if (weight.IsOn(device_) && weight.HasStrides(slot.strides)) return true;
  nb::object copy = helpers_.attr("stand_in")(tensor, slot.strides, device_.ToString());
  reading.request.weights[index] = TensorView(copy).data();
  reading.stand_ins.emplace_back(index, std::move(copy));
  return true;
}

std::pair<std::byte*, nb::object> ParameterReader::ReadGradient(int index,
                                                                const TensorSpec& spec) const {
  const Slot& slot = slots_[index];
  nb::object gradient = slot.parameter.attr(grad_);
  if (gradient.is_none()) return {};
  if (slot.complex || !IsOrdinary(gradient)) gradient = plain_gradient_(slot.parameter);
  std::optional<std::byte*> address;
  try {
    const TensorView view(gradient);
    if (view.Matches(spec) && view.IsOn(device_) && view.HasStrides(slot.strides) &&
        !view.IsLazy(gradient)) {
      address = view.data();
    }
  } catch (const nb::python_error&) {
    address.reset();  // It is not dense, and the helper will say so.
  }
  if (!address) {
    gradient = helpers_.attr("gradient_stand_in")(slot.parameter, slot.strides, device_.ToString());
    address = TensorView(gradient).data();
  }
  // An empty tensor may have no address, but it still counts a step.
  static std::byte nowhere;
  return {*address == nullptr ? &nowhere : *address, std::move(gradient)};
}

void ParameterReader::Publish(const std::vector<uint8_t>& written, const GroupReading& reading) {
  edited_ = false;
  if (written.empty()) return;
  for (const auto& [index, stand_in] : reading.stand_ins) {
    if (written[index] != 0) helpers_.attr("copy_back")(slots_[index].parameter, stand_in);
  }
  nb::list changed;
  for (size_t i = 0; i < written.size(); ++i) {
    if (written[i] == 0) continue;
    changed.append(slots_[i].parameter);
    ++slots_[i].version;
  }
  mark_changed_(changed);
}

}  // namespace gradweld::python
