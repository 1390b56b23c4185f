#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/access/token.h"
#include "common/rpc/messages.h"
#include "common/transport/address.h"

namespace gradweld {

// The coordinator's end of one Attend stream. Thread-safe, and never blocks or calls back.
class PeerStream {
 public:
  virtual ~PeerStream() = default;
  virtual void Send(v1::Command command) = 0;
  // Ends the stream once everything is sent.
  virtual void Close() = 0;
};

// The server's end of one Collect call. For one thread, and blocks.
class CollectStream {
 public:
  virtual ~CollectStream() = default;
  // False after the last request.
  virtual bool Read(v1::CollectRequest* request) = 0;
  virtual void Write(const v1::CollectReply& reply) = 0;
  virtual bool cancelled() const = 0;
};

using PeerId = uint64_t;

// What stands behind the Coordinator service. Called from many threads, for authorized calls only.
class CoordinatorHandler {
 public:
  virtual ~CoordinatorHandler() = default;
  virtual PeerId Connected(std::shared_ptr<PeerStream> stream) = 0;
  virtual void Received(PeerId peer, const v1::Report& report) = 0;
  virtual void Disconnected(PeerId peer) = 0;
  // These may block.
  virtual absl::Status Collect(CollectStream& stream) = 0;
  virtual v1::ClusterStatus GetStatus() = 0;
};

// Likewise for the Worker service.
struct WorkerHandler {
  std::function<v1::WorkerStatus()> get_status;
  std::function<absl::StatusOr<v1::StreamsReport>(const v1::StreamsRequest&)> manage_streams;
};

// A gRPC server with health and reflection, which checks a token on everything but health.
class RpcServer {
 public:
  struct Options {
    // Without one, it listens on a Unix socket with a random name.
    std::optional<Address> address;
    Token token;
  };

  static absl::StatusOr<std::unique_ptr<RpcServer>> ForCoordinator(const Options& options,
                                                                   CoordinatorHandler& handler);
  static absl::StatusOr<std::unique_ptr<RpcServer>> ForWorker(const Options& options,
                                                              WorkerHandler handler);

  // Gives open calls a moment to finish, then cancels them.
  virtual ~RpcServer() = default;

  // What clients connect to, with the port that was picked.
  virtual const std::string& target() const = 0;
  virtual void SetHealthy(bool healthy) = 0;
};

}  // namespace gradweld
