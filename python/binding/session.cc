#include "python/binding/session.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "absl/time/clock.h"
#include "common/telemetry/log.h"

namespace gradweld::python {

SharedSession::SharedSession(const TrainerSettings& settings, int rank, int world_size,
                             nb::handle gather, const std::string& rendezvous_host,
                             const std::optional<std::string>& device, const std::string& job,
                             bool offload) {
  std::optional<nb::python_error> raised;
  SessionOptions options{.settings = settings,
                         .rank = rank,
                         .world_size = world_size,
                         .optimizes = device.has_value(),
                         .device = Unwrap(DeviceId::Parse(device.value_or("cpu"))),
                         .offload = offload,
                         .job = job,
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
  options.cancelled = [&] {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) raised.emplace();
    return raised.has_value();
  };
  auto opened = WithoutGil([&] { return Session::Open(std::move(options)); });
  if (raised) throw std::move(*raised);
  session_.reset(Unwrap(std::move(opened)).release(),
                 [](Session* session) { Session::Close(std::unique_ptr<Session>(session)); });
}

std::shared_ptr<Client> SharedSession::client() const {
  if (!session_) Check(absl::FailedPreconditionError("this optimizer or client is closed"));
  if (!session_->usable()) {
    Check(absl::FailedPreconditionError("a forked process cannot use its parent's job"));
  }
  return {session_, &session_->client()};
}

std::shared_ptr<Client> SharedSession::TryClient() const {
  return session_ && session_->usable() ? client() : nullptr;
}

void SharedSession::Close() {
  std::shared_ptr<Session> session = std::move(session_);
  WithoutGil([&] {
    if (session && session->usable()) session->client().Leave();
    session.reset();
  });
  while (!orphans_.empty() && orphans_.front().first.done()) DropFinished();
}

// One that stays unfinished goes to the back, so it hides no others. Freeing a tensor can run
// Python code that comes back here, so the queue is settled first.
void SharedSession::DropFinished() {
  while (!orphans_.empty()) {
    auto orphan = std::move(orphans_.front());
    orphans_.pop_front();
    if (!orphan.first.done()) return orphans_.push_back(std::move(orphan));
    const absl::Status outcome = orphan.first.Wait();
    if (absl::IsInvalidArgument(outcome) || absl::IsDeadlineExceeded(outcome)) {
      Log(Severity::kWarning, "a collective that nobody waited for failed: " + MessageOf(outcome));
    }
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
          [](TrainerSettings* self, const std::optional<std::string>& address, double timeout) {
            TrainerSettings settings =
                Unwrap(TrainerSettings::FromEnvironment(absl::Seconds(timeout)));
            if (address) settings.address = Unwrap(Address::Parse(*address)).ToString();
            new (self) TrainerSettings(std::move(settings));
          },
          nb::arg("address").none(),
          nb::arg("timeout") = absl::ToDoubleSeconds(TrainerSettings().timeout))
      .def_prop_ro("timeout",
                   [](const TrainerSettings& self) { return absl::ToDoubleSeconds(self.timeout); });

  nb::class_<SharedSession>(module, "Session")
      .def(nb::init<const TrainerSettings&, int, int, nb::handle, const std::string&,
                    const std::optional<std::string>&, const std::string&, bool>(),
           nb::arg("settings"), nb::arg("rank"), nb::arg("world_size"),
           nb::arg("gather").none() = nb::none(), nb::arg("host") = "",
           nb::arg("device").none() = nb::none(), nb::arg("job") = "", nb::arg("offload") = false)
      .def_prop_ro("rank", [](const SharedSession& self) { return self.client()->options().rank; })
      .def_prop_ro("world_size",
                   [](const SharedSession& self) { return self.client()->options().world_size; })
      .def("status",
           [](const SharedSession& self) {
             const CoordinatorTarget target = self.client()->options().coordinator;
             return ToJson(Unwrap(WithoutGil([&] { return FetchStatus(target); })));
           })
      .def_rw("timeout", &SharedSession::timeout)
      .def("close", &SharedSession::Close);

  module.def("await_closed", &Session::AwaitClosed, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace gradweld::python
