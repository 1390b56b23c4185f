#include "common/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <deque>
#include <mutex>
#include <string_view>

#include "common/rpc/conventions.h"
#include "gradweld/v1/gradweld.grpc.pb.h"

namespace gradweld {
namespace {

namespace interception = grpc::experimental;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.raw_code()), MessageOf(status)};
}

grpc::Status Authorize(const grpc::ServerContextBase& context, const std::string& expected) {
  const auto given = context.client_metadata().find(kAuthorizationKey);
  if (given == context.client_metadata().end()) {
    return {grpc::UNAUTHENTICATED, "no token: send the metadata 'authorization: Bearer TOKEN'"};
  }
  return SecretsMatch({given->second.data(), given->second.size()}, expected)
             ? grpc::Status::OK
             : grpc::Status(grpc::UNAUTHENTICATED, "wrong token");
}

// Reflection is gRPC's own service, so its token can only be checked from outside, where a call
// can be cancelled but not given a status.
class ReflectionGuard final : public interception::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(std::string expected) : expected_(std::move(expected)) {}

  interception::Interceptor* CreateServerInterceptor(interception::ServerRpcInfo* call) override {
    if (!std::string_view(call->method()).starts_with("/grpc.reflection.")) return nullptr;
    return new Check(*call->server_context(), expected_);
  }

 private:
  class Check final : public interception::Interceptor {
   public:
    Check(grpc::ServerContextBase& context, const std::string& expected)
        : context_(context), expected_(expected) {}

    void Intercept(interception::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              interception::InterceptionHookPoints::POST_RECV_INITIAL_METADATA) &&
          !Authorize(context_, expected_).ok()) {
        context_.TryCancel();
      }
      batch->Proceed();
    }

   private:
    grpc::ServerContextBase& context_;
    const std::string& expected_;
  };

  const std::string expected_;
};

class AttendReactor final : public grpc::ServerBidiReactor<v1::Report, v1::Command>,
                            public PeerStream {
 public:
  static AttendReactor* Start(CoordinatorHandler& handler, const grpc::Status& authorization) {
    const auto reactor = std::make_shared<AttendReactor>(handler);
    reactor->self_ = reactor;
    if (authorization.ok()) {
      reactor->peer_ = handler.Connected(reactor);
      reactor->ReadNext();
    } else {
      reactor->Finish(authorization);
    }
    return reactor.get();
  }

  explicit AttendReactor(CoordinatorHandler& handler) : handler_(handler) {}

  void Send(v1::Command command) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    outgoing_.push_back(std::move(command));
    if (outgoing_.size() == 1) StartWrite(&outgoing_.front());
  }

  void Close() override {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(closing_, true) && outgoing_.empty()) Finish(grpc::Status::OK);
  }

 private:
  void ReadNext() {
    const std::lock_guard lock(mutex_);
    if (!closing_) StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      handler_.Received(peer_, incoming_);
      ReadNext();
    } else {
      handler_.Disconnected(peer_);
      Close();
    }
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    outgoing_.erase(outgoing_.begin(), ok ? outgoing_.begin() + 1 : outgoing_.end());
    if (!outgoing_.empty()) {
      StartWrite(&outgoing_.front());
    } else if (closing_) {
      Finish(grpc::Status::OK);
    }
  }

  void OnDone() override { const auto last_use = std::move(self_); }

  CoordinatorHandler& handler_;
  std::shared_ptr<AttendReactor> self_;  // gRPC's share of ownership.
  PeerId peer_ = 0;
  v1::Report incoming_;
  std::mutex mutex_;
  std::deque<v1::Command> outgoing_;  // The first is being written.
  bool closing_ = false;
};

class GrpcCollectStream final : public CollectStream {
 public:
  using Messages = grpc::ServerReaderWriter<v1::CollectReply, v1::CollectRequest>;

  GrpcCollectStream(grpc::ServerContext& context, Messages& messages)
      : context_(context), messages_(messages) {}

  bool Read(v1::CollectRequest* request) override { return messages_.Read(request); }
  void Write(const v1::CollectReply& reply) override { messages_.Write(reply); }
  bool cancelled() const override { return context_.IsCancelled(); }

 private:
  grpc::ServerContext& context_;
  Messages& messages_;
};

class CoordinatorService final
    : public v1::Coordinator::WithCallbackMethod_Attend<v1::Coordinator::Service> {
 public:
  CoordinatorService(const Token& token, CoordinatorHandler& handler)
      : expected_(AuthorizationOf(token)), handler_(handler) {}

  grpc::ServerBidiReactor<v1::Report, v1::Command>* Attend(
      grpc::CallbackServerContext* context) override {
    return AttendReactor::Start(handler_, Authorize(*context, expected_));
  }

  grpc::Status Collect(grpc::ServerContext* context,
                       GrpcCollectStream::Messages* messages) override {
    if (grpc::Status refusal = Authorize(*context, expected_); !refusal.ok()) return refusal;
    GrpcCollectStream stream(*context, *messages);
    return ToGrpc(handler_.Collect(stream));
  }

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::StatusRequest* /*request*/,
                         v1::ClusterStatus* status) override {
    grpc::Status authorization = Authorize(*context, expected_);
    if (authorization.ok()) *status = handler_.GetStatus();
    return authorization;
  }

 private:
  const std::string expected_;
  CoordinatorHandler& handler_;
};

class WorkerService final : public v1::Worker::Service {
 public:
  WorkerService(const Token& token, WorkerHandler handler)
      : expected_(AuthorizationOf(token)), handler_(std::move(handler)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::StatusRequest* /*request*/,
                         v1::WorkerStatus* status) override {
    grpc::Status authorization = Authorize(*context, expected_);
    if (authorization.ok()) *status = handler_.get_status();
    return authorization;
  }

  grpc::Status ManageStreams(grpc::ServerContext* context, const v1::StreamsRequest* request,
                             v1::StreamsReport* reply) override {
    if (grpc::Status refusal = Authorize(*context, expected_); !refusal.ok()) return refusal;
    const absl::StatusOr<v1::StreamsReport> report = handler_.manage_streams(*request);
    if (report.ok()) *reply = *report;
    return ToGrpc(report.status());
  }

 private:
  const std::string expected_;
  const WorkerHandler handler_;
};

class GrpcServer final : public RpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Options& options,
                                                          std::unique_ptr<grpc::Service> service) {
    InitializeRpc();
    static std::once_flag once;
    std::call_once(once, [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    });
    if (options.address) GW_TRY(CheckCanListen(*options.address));

    auto server = std::make_unique<GrpcServer>();
    server->service_ = std::move(service);
    server->target_ =
        options.address ? options.address->ToString() : "unix-abstract:gradweld-" + RandomHex(16);
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(server->target_, grpc::InsecureServerCredentials(), &port);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.SetMaxReceiveMessageSize(kMaxRpcBytes);
    builder.RegisterService(server->service_.get());
    std::vector<std::unique_ptr<interception::ServerInterceptorFactoryInterface>> guards;
    guards.push_back(std::make_unique<ReflectionGuard>(AuthorizationOf(options.token)));
    builder.experimental().SetInterceptorCreators(std::move(guards));
    server->server_ = builder.BuildAndStart();
    if (!server->server_)
      return absl::FailedPreconditionError("cannot listen on " + server->target_);
    if (options.address) {
      server->target_ = Address{options.address->host, static_cast<uint16_t>(port)}.ToString();
    }
    return server;
  }

  ~GrpcServer() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  }

  const std::string& target() const override { return target_; }
  void SetHealthy(bool healthy) override {
    server_->GetHealthCheckService()->SetServingStatus(healthy);
  }

 private:
  std::string target_;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::ForCoordinator(const Options& options,
                                                                     CoordinatorHandler& handler) {
  return GrpcServer::Start(options, std::make_unique<CoordinatorService>(options.token, handler));
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::ForWorker(const Options& options,
                                                                WorkerHandler handler) {
  return GrpcServer::Start(options,
                           std::make_unique<WorkerService>(options.token, std::move(handler)));
}

}  // namespace gradweld
