#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/client.h"
#include "node/neighbours.h"
#include "node/trainer_settings.h"

namespace gradweld {

class Coordinator;
class Worker;

struct SessionOptions {
  TrainerSettings settings;
  int rank = 0;
  int world_size = 1;
  bool optimizes = false;
  DeviceId device;
  bool offload = false;
  // On daemons, ranks that know the job's name need no `gather`.
  std::string job;
  // Asked now and then while it waits for such ranks.
  std::function<bool()> cancelled;

  // Gives every rank what each passed, in rank order. It carries a few short strings, and is used
  // only while the session opens. Not needed by a single rank.
  std::function<absl::StatusOr<std::vector<std::string>>(const std::string&)> gather;
  // A host on the network that the ranks share, such as that of their rendezvous.
  std::string rendezvous_host;
};

// A trainer's Client, with all that it needs in this process. With an address that is only its
// Streams. Without one, every rank also hosts a worker on those Streams, and rank 0 the
// coordinator.
class Session {
 public:
  // Every rank must call this. If one fails, all do, with its error.
  static absl::StatusOr<std::unique_ptr<Session>> Open(SessionOptions options);

  // Leaves the job. A worker in this process goes on serving the other ranks in the background
  // until they have left too, and holds up a successful exit of the process for as long.
  static void Close(std::unique_ptr<Session> session);
  // Waits for that, for a process that will not exit in the usual way.
  static void AwaitClosed();

  ~Session();

  Client& client() const { return *client_; }
  // False in a forked child, which must leave the Session alone.
  bool usable() const;

 private:
  explicit Session(SessionOptions options);

  absl::Status Start();
  absl::Status StartByName();
  absl::Status AwaitStart();
  // Shares an outcome with the other ranks. Returns all of their values, or the first error.
  absl::StatusOr<std::vector<std::string>> Share(const absl::StatusOr<std::string>& outcome) const;
  absl::StatusOr<std::string> ListeningHost() const;
  absl::StatusOr<std::string> Invite();
  absl::StatusOr<std::string> Join(const std::string& job, const std::string& address,
                                   const std::string& secret);
  absl::Status StartWorker(const CoordinatorTarget& coordinator);
  bool embedded() const { return options_.settings.address.empty(); }

  SessionOptions options_;
  HostShare share_;
  Streams streams_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<Client> client_;
};

}  // namespace gradweld
