#pragma once

#include <cstdint>
#include <vector>

#include "common/core/dtype.h"
#include "common/core/route.h"
#include "worker/kernels/decision.h"

namespace gradweld {

// In these tables every pointer is to device memory, and every row starts on a block of its tensor.
// State (planes and sums) is aligned to a cache line and padded to kPaddingElements. Trainers'
// tensors need only be aligned to their elements.

struct SumRow {
  void* out;  // Null if only the squares are wanted.
  int64_t count;
  DType type;  // Of the terms.
};

// out = (the sum of each rank's term times its factor, in rank order) / divisor, in the terms'
// PrecisionOf.
struct SumTable {
  enum Output : uint8_t {
    kScratch,  // State that is about to be read.
    kKept,     // State that will have left the cache before it is read.
  };

  std::vector<SumRow> rows;
  std::vector<const void*> terms;     // For each row, one for each rank. Null counts as zero.
  std::vector<float> factors;         // For each rank.
  const float* loss_scale = nullptr;  // If set, the factors are divided by it.
  float divisor = 1;
  Output output = kScratch;
  ExactSum* squares = nullptr;  // If set, gains the sum of each block's squares.
};

struct DecisionRow {
  SliceHeader* header;
  int32_t group;
  bool wide = false;  // Its weights are float64.
};

struct DecisionTable {
  StepTerms terms;
  std::vector<GroupOptions> groups;
  std::vector<DecisionRow> rows;  // The slices that take part in the step.
  Ledger* ledger = nullptr;
  uint64_t* skips =
      nullptr;  // Counts skipped steps. It is in staging memory, where the host sees it.
};

// Which loop a row needs.
struct UpdateKind {
  Variant variant;
  DType type;   // Of the weight.
  bool summed;  // The gradient is a sum, in full precision, rather than of the weight's type.

  bool operator==(const UpdateKind&) const = default;
};

struct UpdateRow {
  const SliceHeader* header;
  const void* gradient;
  void* weight;
  void* planes[kPlanes];
  int64_t count;
  UpdateKind kind;
};

// Calls `update.operator()<variant, Weight, Gradient>()` with the caller's types for the formats.
template <class Float64, class Float32, class BFloat16, class Float16, class Update>
void DispatchUpdate(UpdateKind kind, Update update) {
  const auto by_variant = [&]<class Weight, class Gradient>() {
    switch (kind.variant) {
      case Variant::kSgd:
        return update.template operator()<Variant::kSgd, Weight, Gradient>();
      case Variant::kSgdMomentum:
        return update.template operator()<Variant::kSgdMomentum, Weight, Gradient>();
      case Variant::kAdam:
        return update.template operator()<Variant::kAdam, Weight, Gradient>();
      case Variant::kAmsgrad:
        return update.template operator()<Variant::kAmsgrad, Weight, Gradient>();
    }
  };
  const auto by_gradient = [&]<class Weight>() {
    kind.summed ? by_variant.template operator()<Weight, Float32>()
                : by_variant.template operator()<Weight, Weight>();
  };
  if (kind.type == DType::kFloat64) by_variant.template operator()<Float64, Float64>();
  if (kind.type == DType::kFloat32) by_variant.template operator()<Float32, Float32>();
  if (kind.type == DType::kBFloat16) by_gradient.template operator()<BFloat16>();
  if (kind.type == DType::kFloat16) by_gradient.template operator()<Float16>();
}

}  // namespace gradweld
