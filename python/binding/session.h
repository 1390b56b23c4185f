#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "node/session.h"
#include "python/binding/errors.h"

namespace gradweld::python {

// A Session that Python may close while another of its threads still waits in it.
class SharedSession {
 public:
  // `device` is that of an optimizer's parameters, if there will be one.
  SharedSession(const TrainerSettings& settings, int rank, int world_size, nb::handle gather,
                const std::string& rendezvous_host, const std::optional<std::string>& device,
                const std::string& job, bool offload);

  // Raises if it is closed, or if this is a forked child. The Client lives as long as the result.
  std::shared_ptr<Client> client() const;
  // Null instead.
  std::shared_ptr<Client> TryClient() const;
  void Close();

  // Keeps `tensors` alive while an operation that Python has dropped may touch them.
  void Adopt(const Handle& handle, std::vector<nb::object> tensors) {
    orphans_.emplace_back(handle, std::move(tensors));
  }
  void DropFinished();

  std::optional<double> timeout;  // Of collectives, in seconds, if it is no longer the job's.

 private:
  std::deque<std::pair<Handle, std::vector<nb::object>>> orphans_;  // Outlives the session.
  std::shared_ptr<Session> session_;
};

// Waits without the GIL, and returns whether the operation is done. Raises what a signal handler
// raises.
bool AwaitInterruptibly(const Handle& handle, absl::Duration timeout);

// Raises the error of an operation that is done, if it has one.
void CheckOutcome(Client& client, const Handle& handle);

void DefineSession(nb::module_& module);

}  // namespace gradweld::python
