#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/access/token.h"
#include "common/rpc/messages.h"

namespace gradweld {

struct CoordinatorTarget {
  std::string address;  // "HOST:PORT", or an RpcServer's target.
  Token token;
  // How long a coordinator that is still starting gets to begin listening.
  absl::Duration patience = absl::Seconds(4);
  // What errors call it. By default, "the coordinator at ADDRESS".
  std::string name;

  std::string Describe() const { return name.empty() ? "the coordinator at " + address : name; }
};

// A worker's or a trainer's end of the Attend stream.
class Connection {
 public:
  // Returns once the coordinator has accepted the token. Fails with Unauthenticated or Unavailable.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const CoordinatorTarget& target);
  virtual ~Connection() = default;

  // Thread-safe. A report that cannot be sent is dropped, and Next() says why.
  virtual void Send(const v1::Report& report) = 0;

  // Waits for the next command, on one thread at a time. Fails when the coordinator is gone or has
  // been silent for about a lease, and must not be called after that.
  virtual absl::StatusOr<v1::Command> Next() = 0;

  // Makes Next() fail. Thread-safe.
  virtual void Cancel() = 0;
};

absl::StatusOr<v1::ClusterStatus> FetchStatus(const CoordinatorTarget& target);
// The target is a worker.
absl::StatusOr<v1::StreamsReport> FetchStreams(const CoordinatorTarget& target,
                                               const v1::StreamsRequest& request);

}  // namespace gradweld
