#include "common/rpc/messages.h"

#include <google/protobuf/util/json_util.h>

#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gradweld {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 42;

}  // namespace

v1::Error ToProto(const absl::Status& status) {
  v1::Error error;
  error.set_code(status.raw_code());
  error.set_message(MessageOf(status));
  return error;
}

v1::RouteSpec ToProto(const RouteSpec& spec) {
  v1::RouteSpec proto;
  proto.set_rule(static_cast<v1::Rule>(spec.rule));
  proto.set_keeps_sum(spec.keeps_sum);
  proto.set_whole_planes(spec.whole_planes);
  for (const TensorSpec& tensor : spec.tensors) {
    v1::TensorSpec& out = *proto.add_tensors();
    out.set_dtype(static_cast<v1::DType>(tensor.dtype));
    out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    out.set_moments(tensor.moments);
  }
  return proto;
}

v1::Route ToProto(const Route& route) {
  v1::Route proto;
  proto.set_id(route.id);
  proto.set_base(route.base);
  *proto.mutable_spec() = ToProto(route.spec);
  for (const Shard& shard : route.shards) {
    v1::Shard& slices = *proto.add_shards();
    for (const Slice& slice : shard) {
      v1::Slice& out = *slices.add_slices();
      out.set_tensor(slice.tensor);
      out.set_begin(slice.begin);
      out.set_count(slice.count);
    }
  }
  return proto;
}

absl::Status FromProto(const v1::Error& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

absl::StatusOr<RouteSpec> FromProto(const v1::RouteSpec& spec) {
  const auto too_large = [] {
    return absl::InvalidArgumentError(absl::StrCat("one operation takes at most ", kMaxTensors,
                                                   " tensors and ", kMaxElements, " elements"));
  };
  if (!v1::Rule_IsValid(spec.rule())) return absl::InvalidArgumentError("unknown update rule");
  if (std::cmp_greater(spec.tensors_size(), kMaxTensors)) return too_large();
  RouteSpec result{.rule = static_cast<Rule>(spec.rule()),
                   .keeps_sum = spec.keeps_sum(),
                   .whole_planes = spec.whole_planes()};
  double elements = 0;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    bool valid = v1::DType_IsValid(tensor.dtype()) &&
                 IsTrainable(static_cast<DType>(tensor.dtype())) && tensor.moments() >= 0 &&
                 tensor.moments() <= kMaxMoments;
    double count = 1;
    for (const int64_t extent : tensor.shape()) {
      valid = valid && extent >= 0;
      count *= static_cast<double>(extent);
      if (count > kMaxElements) return too_large();
    }
    if (!valid) {
      return absl::InvalidArgumentError(absl::StrCat(
          "tensor ", result.tensors.size(), " has an invalid dtype, shape or number of moments"));
    }
    elements += count;
    result.tensors.push_back({.dtype = static_cast<DType>(tensor.dtype()),
                              .shape = {tensor.shape().begin(), tensor.shape().end()},
                              .moments = tensor.moments()});
  }
  if (elements > kMaxElements) return too_large();
  return result;
}

absl::StatusOr<Route> FromProto(const v1::Route& route) {
  Route result{.id = route.id(), .base = route.base()};
  GW_ASSIGN(result.spec, FromProto(route.spec()));
  for (const v1::Shard& shard : route.shards()) {
    Shard& slices = result.shards.emplace_back();
    for (const v1::Slice& slice : shard.slices()) {
      slices.push_back({slice.tensor(), slice.begin(), slice.count()});
    }
  }
  return result;
}

Topology FromProto(const v1::Topology& proto) {
  Topology topology{.host_of_rank = {proto.host_of_rank().begin(), proto.host_of_rank().end()}};
  topology.on_gpus = proto.on_gpus();
  int lanes = 0;
  for (const v1::Topology::Worker& worker : proto.workers()) {
    topology.workers.push_back({worker.host(), worker.rank(), lanes, worker.lanes()});
    lanes += worker.lanes();
  }
  if (proto.chunk_bytes() > 0) {
    topology.chunk_bytes = RoundUp(
        std::clamp(proto.chunk_bytes(), Topology::kLeastChunkBytes, Topology::kMostChunkBytes),
        kCacheLine);
  }
  return topology;
}

v1::Report FailureReport(JobId job, const absl::Status& error) {
  v1::Report report;
  report.mutable_failure()->set_job(job);
  *report.mutable_failure()->mutable_error() = ToProto(error);
  return report;
}

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  std::ignore = google::protobuf::util::MessageToJsonString(message, &json, options);
  return json;
}

absl::Status FromJson(const std::string& json, google::protobuf::Message* message) {
  const auto status = google::protobuf::util::JsonStringToMessage(json, message);
  return status.ok() ? absl::OkStatus() : absl::InvalidArgumentError(std::string(status.message()));
}

}  // namespace gradweld
