#include "python/binding/optimizer.h"

#include <malloc.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/device/checksum.h"
#include "python/binding/overlap.h"
#include "python/binding/parameter_reader.h"
#include "python/binding/session.h"
#include "python/binding/tensor_view.h"
#include "python/binding/torch_threads.h"
#include "python/binding/waiting.h"

namespace gradweld::python {
namespace {

std::byte* DataOf(nb::handle tensor) {
  return tensor.is_none() ? nullptr : TensorView(tensor).data();
}

// A tensor of bytes that keeps the Buffer alive.
nb::object TensorOver(const Buffer& buffer) {
  if (buffer.size() == 0) return nb::none();
  const nb::capsule owner(new Buffer(buffer),
                          [](void* own) noexcept { delete static_cast<Buffer*>(own); });
  return nb::ndarray<nb::pytorch, uint8_t>(buffer.data(), {static_cast<size_t>(buffer.size())},
                                           owner)
      .cast();
}

// One optimizer's operations on its job.
class ParameterTable {
 public:
  ParameterTable(SharedSession& session, const std::string& rule)
      : session_(session),
        rule_(rule == "sgd" ? Rule::kSgd : Rule::kAdam),
        reader_(session.client()->options()),
        overlap_(session) {}

  int MomentsFor(const nb::dict& group) const { return MomentsNeeded(rule_, OptionsOf(group)); }

  size_t size() const { return reader_.size(); }
  // Whether steps may clip. The first Append settles that.
  std::optional<bool> clips() const { return route_ ? std::optional(clips_) : std::nullopt; }
  // Whether gradients may be shipped. Likewise.
  std::optional<bool> can_ship() const {
    return route_ ? std::optional(route_->spec.keeps_sum) : std::nullopt;
  }
  bool lends_state() const { return session_.client()->lends_state(); }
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
    const bool ships = can_ship().value_or(overlaps_);
    route_ = Unwrap(
        WithoutGil([&] { return client->SealParameters(rule_, clips, std::move(specs), ships); }));
    clips_ = route_->spec.keeps_sum || client->solo();
    for (const auto [parameter, entry] : entries) {
      reader_.Append(parameter, nb::cast<bool>(entry.attr("complex")),
                     nb::cast<std::vector<int64_t>>(entry.attr("strides")));
    }
  }

  // Whether steps take shipped gradients, and go on in the background. The same on every rank.
  void set_overlaps(bool overlaps) { overlaps_ = overlaps; }
  bool overlaps() const { return overlaps_; }

  // Whether Step would go ahead.
  bool Fits(const nb::list& groups, bool checked) {
    GroupReading reading{.request = {.shipped = true}};
    return Ships() && reader_.Read(groups, route_->spec, checked, reading);
  }

  // Returns false if the workers do not hold the parameter, or it has left the groups.
  bool Offer(nb::handle parameter, uint64_t stream) {
    const int index = reader_.IndexOf(parameter);
    if (index < 0 || !reader_.WasListed(index) || !Ships()) return false;
    auto [data, gradient] = reader_.ReadGradient(index, route_->spec.tensors[index]);
    if (data != nullptr) overlap_.Offer(route_, index, data, std::move(gradient), stream);
    return true;
  }

  void Flush(bool all, bool wait) { overlap_.Flush(all, wait); }

  // After a meeting, at which everything has been shipped.
  void Discard(const std::vector<int>& indices) const {
    for (const int index : indices) session_.client()->shipper().Discard(index);
  }

  bool AwaitWeights(nb::handle parameter) {
    const int index = reader_.IndexOf(parameter);
    return index >= 0 && overlap_.AwaitWeights(index);
  }
  void AwaitStep() { overlap_.AwaitStep(); }

  // Returns false, having done nothing, where ParameterReader::Read does. `norm` is None or a
  // gradweld._dtensors.GlobalNorm.
  bool Step(const nb::list& groups, std::optional<double> max_grad_norm, nb::handle norm,
            nb::handle loss_scale, nb::handle found_inf, uint64_t stream, bool idle, bool checked) {
    const std::shared_ptr<Client> client = session_.client();
    GroupReading reading;
    StepRequest& request = reading.request;
    request.idle = idle;
    request.shipped = overlaps_;
    if (overlaps_ && !Ships()) return false;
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

    Settle();
    const Handle handle = Unwrap(client->Step(route_, std::move(request)));
    // Stand-ins are copied back by this thread.
    const bool detaches = overlaps_ && reading.stand_ins.empty();
    if (!detaches) LendThreads(*client, handle);
    std::optional<nb::python_error> interrupt =
        detaches ? AwaitRuling(*client, handle) : AwaitDone(*client, handle);
    bool goes_on = false;
    if (handle.agreed()) {
      last_step_clipped_ = handle.verdict().clips;
      report_.reset();
      skips_ = client->skips();
      ++steps_;
      if (const auto ruling = overlaps_ ? handle.arrivals().ruling() : std::nullopt) {
        report_ = ruling->report;
        skips_ = ruling->skips;
      }
      goes_on = !handle.done();
      if (goes_on) overlap_.Follow(handle, std::move(reading.keep_alive));
      try {
        reader_.Publish(handle.verdict().active, reading);
      } catch (nb::python_error& raised) {
        // A signal that came late in the step is handled in the first Python code after it.
        interrupt.emplace(std::move(raised));
        reader_.Publish(handle.verdict().active, reading);
      }
    }
    if (interrupt) throw std::move(*interrupt);
    if (!goes_on) CheckOutcome(*client, handle);
    return true;
  }

  nb::list Meet(const std::string& name, const nb::bytes& note) {
    Settle();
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

  void LoadState(const nb::dict& planes, const nb::dict& steps) {
    Settle();
    Run([&](Client& client) { return client.LoadState(route_, ViewOf(planes, steps)); });
  }

  // For each of these parameters, its planes and then its step count, as tensors of bytes or None.
  nb::list BorrowState(const std::vector<size_t>& indices) const {
    const std::vector<LentState> lent = Unwrap(session_.client()->BorrowState(*route_));
    nb::list all;
    for (const size_t index : indices) {
      nb::list tensors;
      for (const Buffer& plane : lent.at(index).planes) tensors.append(TensorOver(plane));
      tensors.append(TensorOver(lent[index].steps));
      all.append(tensors);
    }
    return all;
  }

 private:
  bool Ships() const { return overlaps_ && can_ship().value_or(false); }
  void Settle() {
    if (Ships()) overlap_.Settle(route_);
  }

  // Once interrupted, it waits for all of the step.
  static std::optional<nb::python_error> AwaitRuling(Client& client, const Handle& step) {
    while (!WithoutGil([&] { return step.arrivals().AwaitRuling(absl::Milliseconds(50)); })) {
      if (PyErr_CheckSignals() != 0) return AwaitDone(client, step, nb::python_error());
    }
    return std::nullopt;
  }

  static void LendThreads(const Client& client, const Handle& handle) {
    if (!client.in_place() || handle.lanes() == 1) return;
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
    return Finish(*client, submit(*client));
  }

  const SharedSession& session_;
  const Rule rule_;
  ParameterReader reader_;
  Overlap overlap_;
  std::shared_ptr<const Route> route_;
  bool overlaps_ = false;
  bool clips_ = false;
  std::optional<bool> last_step_clipped_;
  std::optional<StepReport> report_;
  uint64_t steps_ = 0;
  uint64_t skips_ = 0;
};

}  // namespace

void DefineOptimizer(nb::module_& module) {
  nb::class_<ParameterTable>(module, "ParameterTable")
      .def(nb::init<SharedSession&, const std::string&>(), nb::keep_alive<1, 2>())
      .def("__len__", &ParameterTable::size)
      .def("moments_for", &ParameterTable::MomentsFor)
      .def_prop_ro("clips", &ParameterTable::clips)
      .def_prop_ro("steps", &ParameterTable::steps)
      .def_prop_ro("skips", &ParameterTable::skips)
      .def_prop_ro("can_ship", &ParameterTable::can_ship)
      .def_prop_rw("overlaps", &ParameterTable::overlaps, &ParameterTable::set_overlaps)
      .def_prop_ro("lends_state", &ParameterTable::lends_state)
      .def("fits", &ParameterTable::Fits)
      .def("offer", &ParameterTable::Offer)
      .def("flush", &ParameterTable::Flush)
      .def("discard", &ParameterTable::Discard)
      .def("await_weights", &ParameterTable::AwaitWeights)
      .def("await_step", &ParameterTable::AwaitStep)
      .def("borrow_state", &ParameterTable::BorrowState)
      .def("append", &ParameterTable::Append)
      .def("step", &ParameterTable::Step, nb::arg("groups"), nb::arg("max_grad_norm").none(),
           nb::arg("norm").none(), nb::arg("loss_scale").none(), nb::arg("found_inf").none(),
           nb::arg("stream"), nb::arg("idle"), nb::arg("checked"))
      .def("meet", &ParameterTable::Meet, nb::arg("name"), nb::arg("note") = nb::bytes(""))
      .def("read_report", &ParameterTable::ReadReport)
      .def("read_steps", &ParameterTable::ReadSteps)
      .def("read_state", &ParameterTable::ReadState)
      .def("load_state", &ParameterTable::LoadState);

  // glibc keeps freed blocks of up to 32 MiB for itself.
  module.def("release_freed_memory", [] { malloc_trim(0); });
  module.def("checksum", [](nb::handle dense_on_host) {
    const TensorView view(dense_on_host);
    int64_t size = view.element_bytes();
    for (const int64_t extent : view.shape()) size *= extent;
    return HostChecksum(view.data(), size);
  });
}

}  // namespace gradweld::python
