#include "worker/engine/kept_sums.h"

namespace gradweld {

KeptSums::Place KeptSums::Find(const Part& part, int passes) const {
  const DType type = route_.spec().tensors[part.tensor].dtype;
  const SliceState& state = route_.store.slice(part.slice);
  if (!narrows_ || passes > 1 || type == PrecisionOf(type)) {
    return {route_.store.At(state.sum, part), PrecisionOf(type)};
  }
  const int64_t padded = RoundUp(route_.shard()[part.slice].count, kPaddingElements);
  return {state.sum + (padded + part.begin - state.begin) * SizeOf(type), type};
}

absl::Status KeptSums::Add(const std::vector<Part>& parts, const SumTable& shipment) {
  const SumTable blank{.factors = shipment.factors, .divisor = shipment.divisor};
  SumTable firsts = blank;
  firsts.output = SumTable::kKept;
  firsts.squares = &bench_.ledger()->squares;
  const int64_t ranks = std::ssize(shipment.factors);
  for (auto terms = shipment.terms.begin(); const Part& part : parts) {
    const DType type = route_.spec().tensors[part.tensor].dtype;
    const auto own = std::exchange(terms, terms + ranks);
    if (passes_[part.tensor] > 0) {
      SumTable one = blank;
      one.rows = {{route_.scratch.data(), part.count, type}};
      one.terms.assign(own, terms);
      GW_TRY(AddAgain(part, one));
      continue;
    }
    const Place place = Find(part, 1);
    const bool is_narrow = place.type != PrecisionOf(type);
    if (is_narrow) GW_TRY(bench_.device().Copy(place.data, *own, part.count * SizeOf(type)));
    firsts.rows.push_back({is_narrow ? nullptr : place.data, part.count, type});
    firsts.terms.insert(firsts.terms.end(), own, terms);
  }
  return firsts.rows.empty() ? absl::OkStatus() : bench_.kernels().Sum(firsts);
}

// Widening in place is safe: parts come in order, and the writes stay behind the reads.
absl::Status KeptSums::AddAgain(const Part& part, const SumTable& one) {
  Kernels& kernels = bench_.kernels();
  GW_TRY(kernels.Sum(one));
  const Place before = Find(part);
  const Place sum = Find(part, 2);
  if (before.type != sum.type) {
    GW_TRY(kernels.Sum(
        {.rows = {{sum.data, part.count, before.type}}, .terms = {before.data}, .factors = {1}}));
  }
  return kernels.Sum({.rows = {{sum.data, part.count, sum.type}},
                      .terms = {sum.data, route_.scratch.data()},
                      .factors = {1, 1}});
}

absl::Status KeptSums::Measure(const std::vector<Part>& parts) {
  SumTable table{.factors = {1}, .squares = &bench_.ledger()->squares};
  for (const Part& part : parts) {
    const Place place = Find(part);
    table.rows.push_back({nullptr, part.count, place.type});
    table.terms.push_back(place.data);
  }
  return bench_.kernels().Sum(table);
}

}  // namespace gradweld
