#include "python/binding/optimizer.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <type_traits>
#include <unordered_map>

#include "absl/strings/str_cat.h"
#include "python/binding/session.h"
#include "python/binding/tensor_view.h"
#include "python/binding/torch_threads.h"

namespace gradweld::python {
namespace {

GroupOptions OptionsOf(const nb::dict& group) {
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

uint64_t AddressOf(nb::handle tensor) {
  return tensor.is_none() ? 0 : reinterpret_cast<uintptr_t>(TensorView(tensor).data());
}

// Waits until the operation is done, since it uses the caller's tensors. If a signal handler raises
// meanwhile, that is returned. The job is given up if other ranks have yet to arrive, or if a
// handler raises again.
std::optional<nb::python_error> AwaitDone(Client& client, const Handle& handle) {
  std::optional<nb::python_error> interrupt;
  while (true) {
    try {
      AwaitInterruptibly(handle, absl::InfiniteDuration());
      return interrupt;
    } catch (nb::python_error& raised) {
      const bool again = interrupt.has_value();
      interrupt.emplace(std::move(raised));
      const nb::gil_scoped_release release;
      if (!handle.WaitFor(absl::Seconds(1)) && (again || !handle.agreed()))
        client.Abort("was interrupted");
    }
  }
}

// The parameters whose state is on the workers, in the order of the job's Route. Python keeps
// them alive, where its garbage collector can see that.
class ParameterTable {
 public:
  ParameterTable(const SharedSession& session, const std::string& rule)
      : session_(session),
        rule_(rule == "sgd" ? Rule::kSgd : Rule::kAdam),
        mark_changed_(nb::module_::import_("torch.autograd.graph").attr("increment_version")) {}

  int MomentsFor(const nb::dict& group) const { return MomentsNeeded(rule_, OptionsOf(group)); }

  const std::vector<nb::handle>& parameters() const { return parameters_; }
  // Whether steps may clip. The first Append settles that.
  std::optional<bool> clips() const { return route_ ? std::optional(clips_) : std::nullopt; }

  void Append(const nb::list& parameters, const std::vector<int>& moments, bool clips) {
    std::vector<TensorSpec> specs = route_ ? route_->spec.tensors : std::vector<TensorSpec>();
    for (size_t i = 0; i < moments.size(); ++i) {
      const TensorView view(parameters[i]);
      specs.push_back({view.dtype().value_or(DType::kUInt8),
                       {view.shape().begin(), view.shape().end()},
                       moments[i]});
    }
    const std::shared_ptr<Client> client = session_.client();
    route_ =
        Unwrap(WithoutGil([&] { return client->SealParameters(rule_, clips, std::move(specs)); }));
    clips_ = clips;
    for (const nb::handle parameter : parameters) {
      index_[parameter.ptr()] = static_cast<int>(parameters_.size());
      parameters_.push_back(parameter);
    }
  }

  // Returns false, having done nothing, if the table no longer describes the groups' parameters.
  bool Step(const nb::list& groups, std::optional<double> max_grad_norm, nb::handle loss_scale,
            nb::handle found_inf, uint64_t stream) {
    const std::shared_ptr<Client> client = session_.client();
    Reading reading{.device = client->options().device};
    if (!route_ || (max_grad_norm && !clips_) || !Read(groups, reading)) return false;
    reading.request.max_grad_norm = max_grad_norm;
    reading.request.local = {stream, AddressOf(loss_scale), AddressOf(found_inf)};

    const Handle handle = Unwrap(client->Step(route_, std::move(reading.request)));
    if (client->solo() && handle.lanes() > 1) {
      WithoutGil([&] { RunOnTorchThreads([&](int thread) { handle.Lend(thread); }); });
    }
    std::optional<nb::python_error> interrupt = AwaitDone(*client, handle);
    if (handle.Wait().ok()) {
      last_step_clipped_ = max_grad_norm.has_value();
      report_.reset();
      Publish(handle.active(), reading);
    }
    if (interrupt) throw std::move(*interrupt);
    CheckOutcome(*client, handle);
    return true;
  }

  void Meet(const std::string& name) const {
    Run([&](Client& client) { return client.Meet(name); });
  }

  // The last step's norm, clip factor and skip flag, fetched once.
  std::optional<std::tuple<std::optional<float>, float, bool>> ReadReport() {
    if (!last_step_clipped_) return std::nullopt;
    if (!report_) report_ = Run([&](Client& client) { return client.ReadReport(route_); }).report();
    return std::tuple(*last_step_clipped_ ? std::optional(report_->grad_norm) : std::nullopt,
                      report_->clip_factor, report_->skipped != 0);
  }

  // `planes` has, for each parameter, a contiguous float32 CPU tensor or None for each plane.
  std::vector<int64_t> ReadState(const nb::list& planes) const {
    return Run([&](Client& client) { return client.ReadState(route_, ViewOf(planes, {})); })
        .steps();
  }

  void LoadState(const nb::list& planes, const std::vector<int64_t>& steps) const {
    Run([&](Client& client) { return client.LoadState(route_, ViewOf(planes, steps)); });
  }

 private:
  struct Reading {
    DeviceId device;
    StepRequest request;
    std::vector<nb::object> keep_alive;
    std::vector<std::pair<int, nb::object>> stand_ins;  // For weights that are not contiguous.
  };

  bool Read(const nb::list& groups, Reading& reading) const {
    StepRequest& request = reading.request;
    request.group_of.assign(parameters_.size(), -1);
    request.weights.assign(parameters_.size(), nullptr);
    request.gradients.assign(parameters_.size(), nullptr);
    reading.keep_alive.reserve(parameters_.size());
    size_t next = 0;  // Parameters nearly always come in the table's order.
    for (const nb::handle group : groups) {
      const auto group_index = static_cast<int32_t>(request.groups.size());
      const int moments =
          MomentsNeeded(rule_, request.groups.emplace_back(OptionsOf(nb::cast<nb::dict>(group))));
      for (const nb::handle parameter : nb::list(group["params"])) {
        if (next >= parameters_.size() || !parameters_[next].is(parameter)) {
          const auto found = index_.find(parameter.ptr());
          if (found == index_.end()) {
            if (IsTrained(parameter)) return false;
            continue;
          }
          next = found->second;
        }
        if (moments > route_->spec.tensors[next].moments) return false;
        request.group_of[next] = group_index;
        if (!ReadParameter(static_cast<int>(next++), reading)) return false;
      }
    }
    return true;
  }

  bool IsTrained(nb::handle parameter) const {
    return nb::cast<bool>(parameter.attr(requires_grad_)) || !parameter.attr(grad_).is_none();
  }

  bool ReadParameter(int index, Reading& reading) const {
    const nb::handle parameter = parameters_[index];
    const TensorSpec& spec = route_->spec.tensors[index];
    const TensorView weight(parameter);
    if (!weight.Matches(spec) || !weight.IsOn(reading.device)) return false;
    reading.request.weights[index] =
        weight.IsContiguous()
            ? weight.data()
            : TensorView(reading.stand_ins.emplace_back(index, Packed(parameter)).second).data();

    nb::object grad = parameter.attr(grad_);
    if (grad.is_none()) return true;
    const TensorView gradient = ViewGradient(grad);
    if (!gradient.Matches(spec) || !gradient.IsOn(reading.device)) {
      throw std::runtime_error(absl::StrCat("the gradient of a ", Describe(spec),
                                            " parameter has another dtype, shape or device"));
    }
    const bool contiguous = gradient.IsContiguous();
    if (!contiguous) grad = Packed(grad);
    reading.request.gradients[index] = contiguous ? gradient.data() : TensorView(grad).data();
    reading.keep_alive.push_back(std::move(grad));
    return true;
  }

  static TensorView ViewGradient(nb::handle grad) {
    try {
      return TensorView(grad);
    } catch (const nb::python_error&) {
      if (!nb::cast<bool>(grad.attr("is_sparse"))) throw;
      throw std::runtime_error("gradweld's optimizers do not support sparse gradients");
    }
  }

  static nb::object Packed(nb::handle tensor) {
    return tensor.attr("detach")().attr("contiguous")();
  }

  // Autograd cannot see writes through an address, so it is told of them.
  void Publish(const std::vector<uint8_t>& active, const Reading& reading) const {
    for (const auto& [index, stand_in] : reading.stand_ins) {
      if (active[index] != 0) parameters_[index].attr("detach")().attr("copy_")(stand_in);
    }
    nb::list changed;
    for (size_t i = 0; i < active.size(); ++i) {
      if (active[i] != 0) changed.append(parameters_[i]);
    }
    mark_changed_(changed);
  }

  StateView ViewOf(const nb::list& planes, std::vector<int64_t> steps) const {
    if (!route_ || planes.size() != parameters_.size())
      throw nb::value_error("expected planes for each parameter");
    StateView view{.steps = std::move(steps)};
    for (const nb::handle tensors : planes) {
      auto& addresses = view.planes.emplace_back();
      for (int plane = 0; plane < kPlanes; ++plane) {
        addresses[plane] = reinterpret_cast<float*>(AddressOf(nb::object(tensors[plane])));
      }
    }
    return view;
  }

  template <class Submit>
  Handle Run(Submit submit) const {
    const std::shared_ptr<Client> client = session_.client();
    Handle handle = submit(*client);
    if (auto interrupt = AwaitDone(*client, handle)) throw std::move(*interrupt);
    CheckOutcome(*client, handle);
    return handle;
  }

  const SharedSession& session_;
  const Rule rule_;
  const nb::object mark_changed_;
  const nb::object grad_ = nb::steal(PyUnicode_InternFromString("grad"));
  const nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  std::shared_ptr<const Route> route_;
  bool clips_ = false;
  std::optional<bool> last_step_clipped_;
  std::optional<StepReport> report_;
  std::vector<nb::handle> parameters_;
  std::unordered_map<PyObject*, int> index_;
};

}  // namespace

void DefineOptimizer(nb::module_& module) {
  nb::class_<ParameterTable>(module, "ParameterTable")
      .def(nb::init<const SharedSession&, const std::string&>(), nb::keep_alive<1, 2>())
      .def("moments_for", &ParameterTable::MomentsFor)
      .def("parameters", &ParameterTable::parameters)
      .def_prop_ro("clips", &ParameterTable::clips)
      .def("append", &ParameterTable::Append)
      .def("step", &ParameterTable::Step, nb::arg("groups"), nb::arg("max_grad_norm").none(),
           nb::arg("loss_scale").none(), nb::arg("found_inf").none(), nb::arg("stream"))
      .def("meet", &ParameterTable::Meet)
      .def("read_report", &ParameterTable::ReadReport)
      .def("read_state", &ParameterTable::ReadState)
      .def("load_state", &ParameterTable::LoadState);
}

}  // namespace gradweld::python
