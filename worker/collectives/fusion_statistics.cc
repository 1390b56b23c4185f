#include "worker/collectives/fusion_statistics.h"

namespace gradweld {

const char* NameOf(SealReason reason) {
  static constexpr std::array kNames{"size", "count",    "time",     "flush",
                                     "wait", "priority", "immediate"};
  return kNames[static_cast<size_t>(reason)];
}

FusionStatistics::Collectives FusionStatistics::Of(std::span<Pending* const> operations) {
  Collectives collectives;
  for (const Pending* operation : operations) {
    collectives.set(static_cast<size_t>(operation->pattern.collective));
  }
  return collectives;
}

void FusionStatistics::Add(Counter counter, Collective collective, int64_t amount) {
  total_[counter] += amount;
  each_[static_cast<size_t>(collective)][counter] += amount;
}

void FusionStatistics::Add(Counter counter, Collectives collectives) {
  ++total_[counter];
  for (size_t i = 0; i < each_.size(); ++i) each_[i][counter] += collectives[i] ? 1 : 0;
}

void FusionStatistics::AddGroup(std::span<Pending* const> operations, SealReason reason) {
  for (const Pending* operation : operations) {
    Add(kOperationsFused, operation->pattern.collective);
    Add(kBytesFused, operation->pattern.collective, operation->bytes);
  }
  Add(static_cast<Counter>(kGroups + static_cast<int>(reason)), Of(operations));
}

v1::FusionCounters FusionStatistics::ToProto(const Counters& counters) {
  v1::FusionCounters proto;
  proto.set_operations_submitted(counters[kOperationsSubmitted]);
  proto.set_bytes_submitted(counters[kBytesSubmitted]);
  proto.set_operations_fused(counters[kOperationsFused]);
  proto.set_bytes_fused(counters[kBytesFused]);
  proto.set_skipped_large(counters[kSkippedLarge]);
  proto.set_skipped_small(counters[kSkippedSmall]);
  proto.set_flushes(counters[kFlushes]);
  proto.set_route_cache_hits(counters[kRouteCacheHits]);
  proto.set_route_cache_misses(counters[kRouteCacheMisses]);
  for (int reason = 0; reason < kReasons; ++reason) {
    const int64_t groups = counters[kGroups + reason];
    (*proto.mutable_groups_by_reason())[NameOf(static_cast<SealReason>(reason))] = groups;
    proto.set_groups(proto.groups() + groups);
  }
  if (const auto groups = static_cast<double>(proto.groups()); groups > 0) {
    proto.set_operations_per_group(static_cast<double>(proto.operations_fused()) / groups);
    proto.set_bytes_per_group(static_cast<double>(proto.bytes_fused()) / groups);
  }
  return proto;
}

void FusionStatistics::Report(v1::FusionStatus& status) const {
  *status.mutable_total() = ToProto(total_);
  for (size_t i = 0; i < each_.size(); ++i) {
    if (each_[i] == Counters{}) continue;
    (*status.mutable_collectives())[kCollectives[i].name] = ToProto(each_[i]);
  }
}

}  // namespace gradweld
