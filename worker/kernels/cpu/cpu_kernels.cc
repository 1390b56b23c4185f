#include "worker/kernels/cpu/cpu_kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <type_traits>

#include "worker/kernels/cpu/combine.h"
#include "worker/kernels/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/cpu_kernels.cc"
#include <hwy/foreach_target.h>
// Highway's other headers must follow that one.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradweld::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/vectors-inl.h"
#define GW_RULE HWY_INLINE
#include "worker/kernels/rules-inl.h"
#undef GW_RULE
#include "worker/kernels/cpu/sum-inl.h"
#include "worker/kernels/cpu/update-inl.h"

}  // namespace
}  // namespace gradweld::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradweld {
namespace {

HWY_EXPORT(SumRows);
HWY_EXPORT(UpdateRows);

class CpuKernels final : public Kernels {
 public:
  absl::Status Sum(const SumTable& table) override {
    HWY_DYNAMIC_DISPATCH(SumRows)(table);
    return absl::OkStatus();
  }

  absl::Status Decide(const DecisionTable& table) override {
    Ledger& ledger = *table.ledger;
    ledger = {.squares = {}, .report = Judge(table.terms, ledger.squares)};
    if (ledger.report.skipped != 0) ++*table.skips;
    for (const DecisionRow& row : table.rows) {
      Advance(table.terms, ledger.report, table.groups[row.group], row.wide, *row.header);
    }
    return absl::OkStatus();
  }

  absl::Status Update(const std::vector<UpdateRow>& rows) override {
    HWY_DYNAMIC_DISPATCH(UpdateRows)(rows);
    return absl::OkStatus();
  }

  absl::Status Combine(const Arithmetic& arithmetic, std::span<const Operand> operands,
                       std::byte* out, int64_t count) override {
    gradweld::Combine(arithmetic, operands, out, count);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Kernels> MakeCpuKernels() { return std::make_unique<CpuKernels>(); }

std::vector<int64_t> CpuKernelTargets() { return hwy::SupportedAndGeneratedTargets(); }

}  // namespace gradweld
#endif
