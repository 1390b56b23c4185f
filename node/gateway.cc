#include "node/gateway.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

// A reply must fit the 4 MiB that gRPC's clients take by default.
constexpr int64_t kMaxBytes = 3 << 20;
constexpr int kMaxOperations = 4096;
constexpr absl::Duration kCancelCheck = absl::Milliseconds(100);

Tensor TensorIn(v1::Tensor& proto, TensorSpec spec) {
  proto.set_dtype(static_cast<v1::DType>(spec.dtype));
  proto.mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
  proto.mutable_data()->resize(spec.bytes());
  return {std::move(spec), BytesOf(proto.mutable_data()->data()).data()};
}

// Points the request at the operation's tensor and at the result's. Counts their bytes off `room`.
absl::Status AddTensors(v1::InlineOperation& operation, const ClientOptions& options,
                        v1::InlineResult& result, int64_t& room, CollectiveRequest& request) {
  const CollectiveRow& row = RowOf(request.collective);
  if (row.sources == Side::kNobody) return absl::OkStatus();
  v1::Tensor& given = *operation.mutable_tensor();
  const TensorSpec spec{static_cast<DType>(given.dtype()),
                        {given.shape().begin(), given.shape().end()}};
  if (!v1::DType_IsValid(given.dtype()) || !spec.Valid()) {
    return absl::InvalidArgumentError("its tensor has an invalid dtype or shape");
  }
  const bool is_root = request.IsRoot(options.rank);
  if (row.Gives(is_root) && std::ssize(given.data()) != spec.bytes()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Describe(spec), " takes ", spec.bytes(), " bytes, but its data has ", given.data().size()));
  }
  TensorSpec out = spec;
  if (row.sinks == Side::kEach && row.sources != Side::kEach) {
    if (out.shape.empty() || out.shape[0] % options.world_size != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the rows of ", Describe(spec), " cannot be split among ", options.world_size, " ranks"));
    }
    out.shape[0] /= options.world_size;
  } else if (row.sources == Side::kEach && row.sinks != Side::kEach) {
    out.shape.insert(out.shape.begin(), options.world_size);
  }
  const int64_t bytes = std::max(spec.bytes(), out.bytes());
  if (bytes > room) {
    return absl::InvalidArgumentError("the tensors of one request, or of its reply, are over " +
                                      FormatBytes(kMaxBytes));
  }
  room -= bytes;
  const bool takes = row.Takes(is_root) || request.collective == Collective::kBroadcast;
  if (row.in_place() && takes) {
    result.mutable_tensor()->Swap(&given);
    std::vector<Tensor>& tensors = row.pairwise() ? request.outputs : request.inputs;
    tensors.push_back(TensorIn(*result.mutable_tensor(), spec));
  } else {
    request.inputs = {TensorIn(given, spec)};
    if (takes) request.outputs = {TensorIn(*result.mutable_tensor(), out)};
  }
  return absl::OkStatus();
}

class Caller {
 public:
  Caller(Client& client, CollectStream& stream) : client_(client), stream_(stream) {}

  absl::StatusOr<v1::CollectReply> Answer(v1::CollectRequest& request) {
    if (request.has_join() || request.operations_size() > kMaxOperations) {
      return absl::InvalidArgumentError(absl::StrCat(
          "only the first request may join, and each has at most ", kMaxOperations, " operations"));
    }
    for (const v1::InlineOperation& operation : request.operations()) {
      if (!v1::Collective_IsValid(operation.collective()) ||
          !v1::Reduction_IsValid(operation.reduction())) {
        return absl::InvalidArgumentError("an operation has an unknown collective or reduction");
      }
    }
    v1::CollectReply reply;
    if (request.has_fusion()) {
      const Handle call = client_.Fusion(request.fusion());
      const absl::Status outcome = Await(call);
      *reply.mutable_fusion() = call.fusion();
      *reply.mutable_fusion()->mutable_error() = ToProto(outcome);
    }
    std::vector<Handle> handles;
    int64_t room = kMaxBytes;
    for (v1::InlineOperation& operation : *request.mutable_operations()) {
      CollectiveRequest call{.collective = static_cast<Collective>(operation.collective()),
                             .reduction = static_cast<Reduction>(operation.reduction()),
                             .root = operation.root(),
                             .tag = operation.tag(),
                             .name = operation.name(),
                             .priority = operation.priority()};
      call.defect =
          MessageOf(AddTensors(operation, client_.options(), *reply.add_results(), room, call));
      handles.push_back(client_.Submit(std::move(call)));
    }
    std::ranges::for_each(handles, &Handle::Urge);
    for (int i = 0; i < std::ssize(handles); ++i) {
      v1::InlineResult& result = *reply.mutable_results(i);
      if (const absl::Status outcome = Await(handles[i]); !outcome.ok()) {
        result.clear_tensor();
        *result.mutable_error() = ToProto(outcome);
      } else if (request.operations(i).collective() == v1::COLLECTIVE_RECV) {
        result.set_source(handles[i].source());
      }
    }
    return reply;
  }

 private:
  absl::Status Await(const Handle& handle) {
    while (!handle.WaitFor(kCancelCheck)) {
      if (stream_.cancelled()) client_.Abort("cancelled its call or was cut off");
    }
    return handle.Wait();
  }

  Client& client_;
  CollectStream& stream_;
};

}  // namespace

absl::Status ServeCollect(const CoordinatorTarget& coordinator, CollectStream& stream) {
  v1::CollectRequest request;
  if (!stream.Read(&request) || !request.has_join() || request.has_fusion() ||
      !request.operations().empty()) {
    return absl::InvalidArgumentError("the first request must be `join` alone");
  }
  const v1::CollectRequest::Join& join = request.join();
  ClientOptions options{.coordinator = coordinator,
                        .job = join.job(),
                        .rank = join.rank(),
                        .world_size = join.world_size()};
  if (join.timeout_seconds() != 0) options.timeout = absl::Seconds(join.timeout_seconds());
  const Streams streams = MakeStreams(1);
  GW_ASSIGN(const auto client, Client::Create(std::move(options), streams));
  GW_TRY(client->AwaitStart([&] { return stream.cancelled(); }));
  stream.Write({});
  while (stream.Read(&request)) {
    GW_ASSIGN(const v1::CollectReply reply, Caller(*client, stream).Answer(request));
    stream.Write(reply);
  }
  if (!stream.cancelled()) client->Leave();
  return absl::OkStatus();
}

}  // namespace gradweld
