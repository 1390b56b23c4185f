#include "python/binding/collectives.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>

#include "python/binding/session.h"
#include "python/binding/tensor_view.h"

namespace gradweld::python {
namespace {

// Not a list, which would make work for Python's garbage collector.
using Objects = std::vector<nb::object>;

// A collective that has been submitted. It keeps the tensors alive, and leaves them with the
// session if Python drops it too soon.
class Work {
 public:
  Work(Handle handle, nb::object session, Objects objects, bool urge_if_dropped)
      : handle_(std::move(handle)),
        session_(std::move(session)),
        objects_(std::move(objects)),
        urge_if_dropped_(urge_if_dropped) {}
  Work(Work&&) = default;

  ~Work() {
    if (!session_.is_valid() || handle_.done()) return;
    if (urge_if_dropped_) Urge();
    session().Adopt(handle_, std::move(objects_));
  }

  bool Poll() const {
    const std::shared_ptr<Client> alive = session().TryClient();
    return alive ? handle_.Poll() : handle_.done();
  }

  void Urge() const {
    if (const std::shared_ptr<Client> alive = session().TryClient()) handle_.Urge();
  }

  bool Wait(std::optional<double> seconds) {
    if (!handle_.done()) {
      const std::shared_ptr<Client> alive = session().client();
      const absl::Duration limit = seconds ? absl::Seconds(*seconds) : absl::InfiniteDuration();
      if (!AwaitInterruptibly(handle_, limit)) return false;
    }
    if (!handle_.Wait().ok()) {
      if (const std::shared_ptr<Client> alive = session().TryClient())
        CheckOutcome(*alive, handle_);
      Check(handle_.Wait());
    }
    return true;
  }

  void Signal(int eventfd) const {
    handle_.OnDone([eventfd] { eventfd_write(eventfd, 1); });
  }

  bool finished() const { return handle_.done(); }
  int source() const { return handle_.source(); }

 private:
  SharedSession& session() const { return *nb::inst_ptr<SharedSession>(session_); }

  Handle handle_;
  nb::object session_;
  Objects objects_;
  bool urge_if_dropped_;
};

class TensorReader {
 public:
  explicit TensorReader(CollectiveRequest& request) : request_(request) {}

  void Read(const nb::list& objects, bool written, std::vector<Tensor>& tensors) {
    tensors.reserve(objects.size());
    for (const nb::handle object : objects) {
      try {
        tensors.push_back(Read(nb::borrow(object), written));
      } catch (const std::exception&) {
        if (!TensorView::IsTorchs(object)) throw;
        request_.defect =
            "a tensor is not plain data on the CPU or a GPU: it may be sparse, meta, a DTensor, or "
            "a "
            "gradient that overlap has shipped";
      }
    }
  }

  Objects Take() { return std::move(objects_); }

 private:
  Tensor Read(nb::object object, bool written) {
    object = TensorView::Unwrapped(std::move(object));
    const TensorView view(object);
    Tensor tensor{
        .spec = {view.dtype().value_or(DType::kUInt8), {view.shape().begin(), view.shape().end()}},
        .data = view.data(),
        .device = view.device()};
    const bool on_gpu = tensor.device.kind == DeviceId::kCuda;
    const bool contiguous = view.IsContiguous();
    if (view.IsLazy(object)) {
      request_.defect =
          "a tensor has its conjugate or negative bit set. Call resolve_conj() or resolve_neg() "
          "first.";
    }
    if (!contiguous) tensor.strides.assign(view.strides().begin(), view.strides().end());
    if (written && view.read_only()) request_.defect = "an array that it must write is read-only";
    if (!view.dtype()) {
      if (RowOf(request_.collective).reduces()) request_.defect = "its dtype cannot be reduced";
      for (int64_t& stride : tensor.strides) stride *= view.element_bytes();
      if (!contiguous) tensor.strides.push_back(1);
      tensor.spec.shape.push_back(view.element_bytes());
    }
    if (on_gpu && !std::exchange(has_stream_, true)) {
      request_.cuda_stream = nb::cast<uint64_t>(
          nb::module_::import_("torch._C").attr("_cuda_getCurrentRawStream")(tensor.device.index));
    }
    objects_.push_back(std::move(object));
    return tensor;
  }

  CollectiveRequest& request_;
  Objects objects_;
  bool has_stream_ = false;
};

// What becomes of an operation after it is submitted.
enum class Manner : uint8_t { kWaited, kKept, kUrgedIfDropped };

Work Submit(nb::pointer_and_handle<SharedSession> session, Collective collective,
            const nb::list& inputs, const nb::list& outputs, Manner manner, Reduction reduction,
            double scale, int root, int32_t tag, std::string name, int32_t priority,
            std::optional<double> timeout, std::vector<int64_t> input_splits,
            std::vector<int64_t> output_splits) {
  session.p->DropFinished();
  const std::shared_ptr<Client> client = session.p->client();
  CollectiveRequest request{.collective = collective,
                            .reduction = reduction,
                            .scale = scale,
                            .root = root,
                            .tag = tag,
                            .input_splits = std::move(input_splits),
                            .output_splits = std::move(output_splits),
                            .name = std::move(name),
                            .priority = priority,
                            .waited = manner == Manner::kWaited};
  if (!timeout) timeout = session.p->timeout;
  if (timeout) request.timeout = absl::Seconds(*timeout);
  TensorReader reader(request);
  const CollectiveRow& row = RowOf(collective);
  reader.Read(inputs, row.in_place() && row.Takes(request.IsRoot(client->options().rank)),
              request.inputs);
  reader.Read(outputs, true, request.outputs);
  return {client->Submit(std::move(request)), nb::borrow(session.h), reader.Take(),
          manner != Manner::kKept && !row.pairwise()};
}

std::string CallFusion(const SharedSession& session, const std::string& json) {
  v1::FusionRequest request;
  Check(FromJson(json, &request));
  const std::shared_ptr<Client> client = session.client();
  const Handle handle = client->Fusion(request);
  AwaitInterruptibly(handle, absl::InfiniteDuration());
  CheckOutcome(*client, handle);
  return ToJson(handle.fusion());
}

}  // namespace

void DefineCollectives(nb::module_& module) {
  using nb::arg;
  nb::enum_<Collective> collectives(module, "Collective");
  for (size_t i = 0; i < kCollectives.size(); ++i) {
    collectives.value(kCollectives[i].name, static_cast<Collective>(i));
  }
  nb::enum_<Reduction> reductions(module, "Reduction");
  for (size_t i = 0; i < kReductions.size(); ++i) {
    reductions.value(kReductions[i], static_cast<Reduction>(i));
  }
  nb::enum_<Manner>(module, "Manner")
      .value("waited", Manner::kWaited)
      .value("kept", Manner::kKept)
      .value("urged_if_dropped", Manner::kUrgedIfDropped);

  nb::class_<Work>(module, "Work")
      .def("done", &Work::Poll)
      .def("finished", &Work::finished)
      .def("urge", &Work::Urge)
      .def("wait", &Work::Wait, arg("timeout").none())
      .def("signal", &Work::Signal)
      .def("source", &Work::source);

  module.def("submit", Submit, arg("session"), arg("collective"), arg("inputs"), arg("outputs"),
             arg("manner"), arg("reduction") = Reduction::kSum, arg("scale") = 1.0, arg("root") = 0,
             arg("tag") = 0, arg("name") = "", arg("priority") = 0,
             arg("timeout").none() = nb::none(), arg("input_splits") = nb::tuple(),
             arg("output_splits") = nb::tuple());
  module.def("drain", [](nb::pointer_and_handle<SharedSession> session) {
    return Work(session.p->client()->Drain(), nb::borrow(session.h), {}, false);
  });
  module.attr("ANY_RANK") = kAnyRank;
  module.def("fusion", CallFusion);
}

}  // namespace gradweld::python
