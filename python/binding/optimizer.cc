#include "python/binding/optimizer.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/device/checksum.h"
#include "python/binding/parameter_reader.h"
#include "python/binding/session.h"
#include "python/binding/tensor_view.h"
#include "python/binding/torch_threads.h"

namespace gradweld::python {
namespace {

std::byte* DataOf(nb::handle tensor) {
  return tensor.is_none() ? nullptr : TensorView(tensor).data();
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

// One optimizer's operations on its job.
class ParameterTable {
 public:
  ParameterTable(const SharedSession& session, const std::string& rule)
      : session_(session),
        rule_(rule == "sgd" ? Rule::kSgd : Rule::kAdam),
        reader_(session.client()->options()) {}

  int MomentsFor(const nb::dict& group) const { return MomentsNeeded(rule_, OptionsOf(group)); }

  size_t size() const { return reader_.size(); }
  // Whether steps may clip. The first Append settles that.
  std::optional<bool> clips() const { return route_ ? std::optional(clips_) : std::nullopt; }
  uint64_t steps() const { return steps_; }
  uint64_t skips() const { return skips_; }

  // Each of `entries` is a gradweld._shards.Form.
  void Append(const nb::dict& entries, bool clips) {
    std::vector<TensorSpec> specs = route_ ? route_->spec.tensors : std::vector<TensorSpec>();
    const nb::object plain = nb::module_::import_("gradweld._tensors").attr("plain");
    for (const auto [parameter, entry] : entries) {
      const nb::object tensor = plain(parameter);
      const TensorView view(tensor);
      specs.push_back({view.dtype().value_or(DType::kUInt8),
                       {view.shape().begin(), view.shape().end()},
                       nb::cast<int>(entry.attr("moments"))});
    }
    const std::shared_ptr<Client> client = session_.client();
    route_ =
        Unwrap(WithoutGil([&] { return client->SealParameters(rule_, clips, std::move(specs)); }));
    clips_ = clips || client->solo();
    for (const auto [parameter, entry] : entries) {
      reader_.Append(parameter, nb::cast<bool>(entry.attr("complex")),
                     nb::cast<std::vector<int64_t>>(entry.attr("strides")));
    }
  }

  // Returns false, having done nothing, where ParameterReader::Read does. `norm` is None or a
  // gradweld._dtensors.GlobalNorm.
  bool Step(const nb::list& groups, std::optional<double> max_grad_norm, nb::handle norm,
            nb::handle loss_scale, nb::handle found_inf, uint64_t stream, bool idle, bool checked) {
    const std::shared_ptr<Client> client = session_.client();
    GroupReading reading;
    StepRequest& request = reading.request;
    request.idle = idle;
    if (!route_ || (max_grad_norm && !clips_ && norm.is_none()) ||
        !reader_.Read(groups, route_->spec, checked, reading)) {
      return false;
    }
    request.local = {stream, reinterpret_cast<uintptr_t>(DataOf(loss_scale)),
                     reinterpret_cast<uintptr_t>(DataOf(found_inf))};
    if (max_grad_norm && !norm.is_none()) {
      const nb::object& total = reading.keep_alive.emplace_back(Measure(request, norm));
      request.outside_squares = reinterpret_cast<ExactSum*>(DataOf(total));
    }
    request.max_grad_norm = max_grad_norm;

    const Handle handle = Unwrap(client->Step(route_, std::move(request)));
    LendThreads(*client, handle);
    std::optional<nb::python_error> interrupt = AwaitDone(*client, handle);
    if (handle.agreed()) {
      last_step_clipped_ = handle.verdict().clips;
      report_.reset();
      skips_ = client->skips();
      ++steps_;
      try {
        reader_.Publish(handle.verdict().active, reading);
      } catch (nb::python_error& raised) {
        // A signal that came late in the step is handled in the first Python code after it.
        interrupt.emplace(std::move(raised));
        reader_.Publish(handle.verdict().active, reading);
      }
    }
    if (interrupt) throw std::move(*interrupt);
    CheckOutcome(*client, handle);
    return true;
  }

  nb::list Meet(const std::string& name, const nb::bytes& note) const {
    const Handle handle =
        Run([&](Client& client) { return client.Meet(name, {note.c_str(), note.size()}); });
    nb::list notes;
    for (const std::string& each : handle.verdict().notes) {
      notes.append(nb::bytes(each.data(), each.size()));
    }
    return notes;
  }

  // The last step's norm, clip factor and skip flag, fetched once.
  std::optional<std::tuple<std::optional<double>, double, bool>> ReadReport() {
    if (!last_step_clipped_) return std::nullopt;
    if (!report_) {
      const Handle handle = Run([&](Client& client) { return client.ReadReport(route_); });
      report_ = handle.verdict().report;
      skips_ = handle.verdict().skips;
    }
    return std::tuple(*last_step_clipped_ ? std::optional(report_->grad_norm) : std::nullopt,
                      report_->clip_factor, report_->skipped != 0);
  }

  std::vector<int64_t> ReadSteps() const {
    if (!route_) return {};
    return Run([&](Client& client) { return client.ReadSteps(route_); }).steps();
  }

  // `planes` maps a parameter's index to a CPU tensor or None for each plane. The tensors have the
  // state's type and layout.
  void ReadState(const nb::dict& planes) const {
    Run([&](Client& client) { return client.ReadState(route_, ViewOf(planes, {})); });
  }

  void LoadState(const nb::dict& planes, const nb::dict& steps) const {
    Run([&](Client& client) { return client.LoadState(route_, ViewOf(planes, steps)); });
  }

 private:
  static void LendThreads(const Client& client, const Handle& handle) {
    if (!client.solo() || handle.lanes() == 1) return;
    WithoutGil([&] { RunOnTorchThreads([&](int thread) { handle.Lend(thread); }); });
  }

  // Returns the squares over all of the norm's ranks.
  nb::object Measure(StepRequest request, nb::handle norm) const {
    for (const nb::handle index : norm.attr("counted_elsewhere")) {
      request.gradients.at(nb::cast<size_t>(index)) = nullptr;
    }
    const nb::object squares = norm.attr("blank")(route_->shards.size(), ExactSum::kCells);
    request.outside_squares = reinterpret_cast<ExactSum*>(DataOf(squares));
    Run([&](Client& client) {
      Handle handle = Unwrap(client.Measure(route_, std::move(request)));
      LendThreads(client, handle);
      return handle;
    });
    return norm.attr("total")(squares);
  }

  StateView ViewOf(const nb::dict& planes, const nb::dict& steps) const {
    if (!route_) throw nb::value_error("the job has no parameters");
    StateView view;
    view.chosen.resize(size());
    view.planes.resize(size());
    view.steps.resize(size());
    for (const auto [key, tensors] : planes) {
      const auto index = nb::cast<size_t>(key);
      view.chosen.at(index) = 1;
      view.steps[index] = nb::cast<int64_t>(steps.get(key, nb::int_(0)));
      for (int plane = 0; plane < kPlanes; ++plane) {
        view.planes[index][plane] = DataOf(nb::object(tensors[plane]));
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
  ParameterReader reader_;
  std::shared_ptr<const Route> route_;
  bool clips_ = false;
  std::optional<bool> last_step_clipped_;
  std::optional<StepReport> report_;
  uint64_t steps_ = 0;
  uint64_t skips_ = 0;
};

}  // namespace

void DefineOptimizer(nb::module_& module) {
  nb::class_<ParameterTable>(module, "ParameterTable")
      .def(nb::init<const SharedSession&, const std::string&>(), nb::keep_alive<1, 2>())
      .def("__len__", &ParameterTable::size)
      .def("moments_for", &ParameterTable::MomentsFor)
      .def_prop_ro("clips", &ParameterTable::clips)
      .def_prop_ro("steps", &ParameterTable::steps)
      .def_prop_ro("skips", &ParameterTable::skips)
      .def("append", &ParameterTable::Append)
      .def("step", &ParameterTable::Step, nb::arg("groups"), nb::arg("max_grad_norm").none(),
           nb::arg("norm").none(), nb::arg("loss_scale").none(), nb::arg("found_inf").none(),
           nb::arg("stream"), nb::arg("idle"), nb::arg("checked"))
      .def("meet", &ParameterTable::Meet, nb::arg("name"), nb::arg("note") = nb::bytes(""))
      .def("read_report", &ParameterTable::ReadReport)
      .def("read_steps", &ParameterTable::ReadSteps)
      .def("read_state", &ParameterTable::ReadState)
      .def("load_state", &ParameterTable::LoadState);

  module.def("checksum", [](nb::handle dense_on_host) {
    const TensorView view(dense_on_host);
    int64_t size = view.element_bytes();
    for (const int64_t extent : view.shape()) size *= extent;
    return HostChecksum(view.data(), size);
  });
}

}  // namespace gradweld::python
