#include "worker/collectives/inline_run.h"

#include <cstring>

#include "worker/kernels/cpu/combine.h"

namespace gradweld {

Topology InlineTopology(const Topology& job) {
  return {
      .host_of_rank = job.host_of_rank, .workers = {{}}, .chunk_bytes = Topology::kMostChunkBytes};
}

absl::StatusOr<std::vector<std::string>> RunInline(const CollectiveRoute& route,
                                                   const Pending& operation) {
  const auto party_of = [&](const End& end) -> size_t {
    if (!RowOf(operation.pattern.collective).pairwise()) return end.rank;
    return end.space == End::kInput ? 0 : 1;
  };
  std::vector<std::string> outputs(operation.parties.size());
  absl::InlinedVector<Operand, 8> operands;
  for (const Leg& leg : route.legs) {
    const size_t bytes = leg.count * leg.width;
    const auto place = [&](const End& end) {
      std::string& output = outputs[party_of(end)];
      output.resize(std::max(output.size(), end.offset + bytes));
      return BytesOf(output.data()).data() + end.offset;
    };
    operands.clear();
    for (const End& end : leg.sources) {
      const std::string& inputs = operation.parties[party_of(end)].submission.inputs;
      if (inputs.size() < end.offset + bytes) {
        return absl::DataLossError(absl::StrCat("rank ", end.rank, " attached too few bytes"));
      }
      const auto* data = reinterpret_cast<const std::byte*>(inputs.data());
      operands.push_back({data + end.offset, false, end.opens_host});
    }
    const std::byte* result = operands[0].data;
    if (leg.arithmetic) {
      std::byte* const first = place(leg.sinks[0]);
      Combine(*leg.arithmetic, operands, first, leg.count);
      result = first;
    }
    if (leg.kept) std::memcpy(place(*leg.kept), result, bytes);
    for (const End& end : leg.sinks) {
      if (std::byte* to = place(end); to != result) std::memcpy(to, result, bytes);
    }
  }
  return outputs;
}

}  // namespace gradweld
