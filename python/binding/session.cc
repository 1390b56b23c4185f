#include "python/binding/session.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "absl/time/clock.h"
#include "python/binding/tensor_view.h"

namespace gradweld::python {
namespace {

// The caller has made them contiguous, and put them on the session's device. A type without
// arithmetic is described as its bytes.
std::vector<Tensor> TensorsOf(const nb::list& objects) {
  std::vector<Tensor> tensors;
  for (const nb::handle object : objects) {
    const TensorView view(object);
    TensorSpec spec{.dtype = view.dtype().value_or(DType::kUInt8),
                    .shape = {view.shape().begin(), view.shape().end()}};
    if (!view.dtype() && view.element_bytes() > 1) spec.shape.push_back(view.element_bytes());
    tensors.push_back({std::move(spec), view.data()});
  }
  return tensors;
}

struct Work {
  Handle handle;
  nb::object session;

  bool Wait(std::optional<double> seconds) const {
    auto& shared = nb::cast<SharedSession&>(session);
    if (!handle.done()) {
      const std::shared_ptr<Client> alive = shared.client();
      const absl::Duration limit = seconds ? absl::Seconds(*seconds) : absl::InfiniteDuration();
      if (!AwaitInterruptibly(handle, limit)) return false;
    }
    shared.DropFinished();
    if (!handle.Wait().ok()) CheckOutcome(*shared.client(), handle);
    return true;
  }
};

template <class Submit>
Work Start(SharedSession& session, const nb::list& objects, Submit submit) {
  session.DropFinished();
  const std::shared_ptr<Client> client = session.client();
  const std::vector<Tensor> tensors = TensorsOf(objects);
  const Handle handle = Unwrap(WithoutGil([&] { return submit(*client, tensors); }));
  session.Guard(handle, objects);
  return {handle, nb::find(session)};
}

}  // namespace

SharedSession::SharedSession(const TrainerSettings& settings, int rank, int world_size,
                             const std::string& device, nb::handle gather,
                             const std::string& rendezvous_host) {
  std::optional<nb::python_error> raised;
  SessionOptions options{.settings = settings,
                         .rank = rank,
                         .world_size = world_size,
                         .device = Unwrap(DeviceId::Parse(device)),
                         .rendezvous_host = rendezvous_host};
  options.gather = [&](const std::string& own) -> absl::StatusOr<std::vector<std::string>> {
    const nb::gil_scoped_acquire gil;
    try {
      return nb::cast<std::vector<std::string>>(gather(own));
    } catch (nb::python_error& error) {
      raised.emplace(std::move(error));
      return absl::AbortedError("the rendezvous failed");
    }
  };
  auto opened = WithoutGil([&] { return Session::Open(std::move(options)); });
  if (raised) throw std::move(*raised);
  session_.reset(Unwrap(std::move(opened)).release(),
                 [](Session* session) { Session::Close(std::unique_ptr<Session>(session)); });
}

std::shared_ptr<Client> SharedSession::client() const {
  if (!session_) Check(absl::FailedPreconditionError("this client is closed"));
  if (!session_->usable()) {
    Check(absl::FailedPreconditionError("a forked process cannot use its parent's job"));
  }
  return {session_, &session_->client()};
}

void SharedSession::Close() {
  std::shared_ptr<Session> session = std::move(session_);
  WithoutGil([&] {
    if (session && session->usable()) session->client().Leave();
    session.reset();
  });
  DropFinished();
}

// Freeing a tensor can run Python code that comes back here, so the queue is settled first.
void SharedSession::DropFinished() {
  while (!guarded_.empty() && guarded_.front().first.done()) {
    const nb::object tensors = std::move(guarded_.front().second);
    guarded_.pop_front();
  }
}

bool AwaitInterruptibly(const Handle& handle, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (true) {
    const absl::Duration slice = std::min(deadline - absl::Now(), absl::Milliseconds(50));
    if (WithoutGil([&] { return handle.WaitFor(slice); })) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (absl::Now() >= deadline) return false;
  }
}

// That a rank has gone may be only a consequence, and the coordinator's word on the cause still on
// its way. Or the rank has raised and is about to exit; launchers show the error of the first
// process to do so, and that should be its own.
void CheckOutcome(Client& client, const Handle& handle) {
  if (absl::IsUnavailable(handle.Wait())) {
    Check(WithoutGil([&] { return client.AwaitEnd(absl::Seconds(3)); }));
  }
  Check(handle.Wait());
}

void DefineSession(nb::module_& module) {
  nb::class_<TrainerSettings>(module, "Settings")
      .def(
          "__init__",
          [](TrainerSettings* self, const std::optional<std::string>& address) {
            TrainerSettings settings = Unwrap(TrainerSettings::FromEnvironment());
            if (address) settings.address = Unwrap(Address::Parse(*address)).ToString();
            new (self) TrainerSettings(std::move(settings));
          },
          nb::arg("address").none())
      .def_prop_ro("timeout",
                   [](const TrainerSettings& self) { return absl::ToDoubleSeconds(self.timeout); });

  nb::class_<Work>(module, "Work")
      .def("done", [](const Work& self) { return self.handle.done(); })
      .def("wait", &Work::Wait, nb::arg("timeout").none());

  nb::class_<SharedSession>(module, "Session")
      .def(nb::init<const TrainerSettings&, int, int, const std::string&, nb::handle,
                    const std::string&>())
      .def("all_reduce",
           [](SharedSession& self, const nb::list& objects, bool average, const std::string& name,
              uint64_t stream) {
             return Start(self, objects, [&](Client& client, const auto& tensors) {
               return client.AllReduce(tensors, average, {name, stream});
             });
           })
      .def("broadcast",
           [](SharedSession& self, const nb::list& objects, int root, const std::string& name,
              uint64_t stream) {
             return Start(self, objects, [&](Client& client, const auto& tensors) {
               return client.Broadcast(tensors, root, {name, stream});
             });
           })
      .def("status",
           [](const SharedSession& self) {
             const CoordinatorTarget target = self.client()->options().coordinator;
             return ToJson(Unwrap(WithoutGil([&] { return FetchStatus(target); })));
           })
      .def("close", &SharedSession::Close);

  module.def("await_closed", &Session::AwaitClosed, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace gradweld::python
