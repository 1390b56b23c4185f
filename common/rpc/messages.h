#pragma once

// The control plane's messages, and their conversions. This brings in Protobuf but not gRPC.

#include <string>

#include "absl/time/time.h"
#include "common/collective/topology.h"
#include "common/core/route.h"
#include "common/core/status.h"
#include "gradweld/v1/gradweld.pb.h"

namespace gradweld {

inline constexpr absl::Duration kPingInterval = absl::Seconds(1);
// A peer that is silent for this long is dead.
inline constexpr absl::Duration kLease = absl::Seconds(8);

v1::Error ToProto(const absl::Status& status);
v1::RouteSpec ToProto(const RouteSpec& spec);
v1::Route ToProto(const Route& route);

absl::Status FromProto(const v1::Error& error);
// Refuses a spec that makes no sense or is past the limits.
absl::StatusOr<RouteSpec> FromProto(const v1::RouteSpec& spec);
absl::StatusOr<Route> FromProto(const v1::Route& route);
Topology FromProto(const v1::Topology& proto);

v1::Report FailureReport(JobId job, const absl::Status& error);

// Protobuf's JSON mapping, with the field names of the .proto file and every field present.
std::string ToJson(const google::protobuf::Message& message);
absl::Status FromJson(const std::string& json, google::protobuf::Message* message);

}  // namespace gradweld
