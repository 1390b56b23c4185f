#include "common/rpc/connection.h"

#include <grpcpp/grpcpp.h>

#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/rpc/conventions.h"
#include "gradweld/v1/gradweld.grpc.pb.h"

namespace gradweld {
namespace {

constexpr int kConnectTimeoutMs = 5000;

std::shared_ptr<grpc::Channel> Connect(const CoordinatorTarget& target) {
  InitializeRpc();
  const auto lease_ms = static_cast<int>(absl::ToInt64Milliseconds(kLease));
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxRpcBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectTimeoutMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, lease_ms / 4);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, lease_ms - lease_ms / 4);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  auto channel =
      grpc::CreateCustomChannel(target.address, grpc::InsecureChannelCredentials(), arguments);
  // If this fails, so does the call that follows, and with the reason.
  channel->WaitForConnected(absl::ToChronoTime(absl::Now() + target.patience));
  return channel;
}

absl::Status Refusal(const CoordinatorTarget& target, const grpc::Status& status) {
  if (status.error_code() == grpc::UNAUTHENTICATED) {
    return absl::UnauthenticatedError(
        absl::StrCat(target.Describe(), " refused the token from ", target.token.origin,
                     ". Set GRADWELD_TOKEN to the token that the coordinator was started with."));
  }
  if (status.error_code() == grpc::UNIMPLEMENTED) {
    return absl::InvalidArgumentError(target.address + " is not a gradweld coordinator");
  }
  return absl::UnavailableError(absl::StrCat("cannot reach ", target.Describe(), " (",
                                             status.error_message(),
                                             "). Check the address, and that it is running."));
}

void Prepare(grpc::ClientContext& context, const CoordinatorTarget& target) {
  context.AddMetadata(kAuthorizationKey, AuthorizationOf(target.token));
  context.set_deadline(absl::ToChronoTime(absl::Now() + kLease));
}

class GrpcConnection final : public Connection {
 public:
  explicit GrpcConnection(const CoordinatorTarget& target)
      : target_(target), stub_(v1::Coordinator::NewStub(Connect(target))) {
    context_.AddMetadata(kAuthorizationKey, AuthorizationOf(target.token));
    stream_ = stub_->Attend(&context_);
  }

  ~GrpcConnection() override { context_.TryCancel(); }

  absl::Status AwaitGreeting() {
    v1::Command ping;
    return stream_->Read(&ping) ? absl::OkStatus() : Refusal(target_, Finish());
  }

  void Send(const v1::Report& report) override {
    const std::lock_guard lock(mutex_);
    if (!finished_) stream_->Write(report);
  }

  absl::StatusOr<v1::Command> Next() override {
    v1::Command command;
    if (stream_->Read(&command)) return command;
    return absl::UnavailableError(absl::StrCat("lost ", target_.Describe(),
                                               ": it exited, was killed or stopped answering (",
                                               Finish().error_message(), ")"));
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  grpc::Status Finish() {
    const std::lock_guard lock(mutex_);
    finished_ = true;
    return stream_->Finish();
  }

  const CoordinatorTarget target_;
  const std::unique_ptr<v1::Coordinator::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::Report, v1::Command>> stream_;
  std::mutex mutex_;  // One write at a time, and none after Finish.
  bool finished_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const CoordinatorTarget& target) {
  auto connection = std::make_unique<GrpcConnection>(target);
  GW_TRY(connection->AwaitGreeting());
  return connection;
}

absl::StatusOr<v1::ClusterStatus> FetchStatus(const CoordinatorTarget& target) {
  const auto stub = v1::Coordinator::NewStub(Connect(target));
  grpc::ClientContext context;
  Prepare(context, target);
  v1::ClusterStatus status;
  const grpc::Status result = stub->GetStatus(&context, v1::StatusRequest(), &status);
  if (!result.ok()) return Refusal(target, result);
  return status;
}

absl::StatusOr<v1::StreamsReport> FetchStreams(const CoordinatorTarget& target,
                                               const v1::StreamsRequest& request) {
  const auto stub = v1::Worker::NewStub(Connect(target));
  grpc::ClientContext context;
  Prepare(context, target);
  v1::StreamsReport report;
  const grpc::Status result = stub->ManageStreams(&context, request, &report);
  if (result.ok()) return report;
  const absl::Status error(static_cast<absl::StatusCode>(result.error_code()),
                           result.error_message());
  if (!absl::IsInvalidArgument(error) && !absl::IsNotFound(error)) return Refusal(target, result);
  return Annotate(target.Describe(), error);
}

}  // namespace gradweld
