#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "node/session.h"
#include "python/binding/errors.h"

namespace gradweld::python {

// A Session that Python may close while another of its threads still waits in it.
class SharedSession {
 public:
  SharedSession(const TrainerSettings& settings, int rank, int world_size,
                const std::string& device, nb::handle gather, const std::string& rendezvous_host);

  // Raises if it is closed, or if this is a forked child. The Client lives as long as the result.
  std::shared_ptr<Client> client() const;
  void Close();

  // Keeps `tensors` alive while the operation may touch them, even if Python drops its Handle.
  void Guard(const Handle& handle, nb::object tensors) {
    guarded_.emplace_back(handle, std::move(tensors));
  }
  void DropFinished();

 private:
  std::deque<std::pair<Handle, nb::object>> guarded_;  // Outlives the session.
  std::shared_ptr<Session> session_;
};

// Waits without the GIL, and returns whether the operation is done. Raises what a signal handler
// raises.
bool AwaitInterruptibly(const Handle& handle, absl::Duration timeout);

// Raises the error of an operation that is done, if it has one.
void CheckOutcome(Client& client, const Handle& handle);

void DefineSession(nb::module_& module);

}  // namespace gradweld::python
