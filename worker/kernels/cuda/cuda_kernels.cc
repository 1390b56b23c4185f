#include "worker/kernels/cuda/cuda_kernels.h"

#include <algorithm>

#include "worker/kernels/cuda/launches.h"
#include "worker/kernels/cuda/table_uploader.h"

namespace gradweld {
namespace {

template <class T>
std::span<const std::byte> Raw(const std::vector<T>& table) {
  return std::as_bytes(std::span(table));
}

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(CudaDevice& device) : device_(device), uploader_(device) {}

  absl::Status Sum(const SumTable& table) override {
    const ScopedCudaDevice scope(device_.id().index);
    cuda::BlockIndex index = NumberBlocks(table.rows);
    GW_ASSIGN(const auto at, uploader_.Upload({Raw(firsts_), Raw(table.rows), Raw(table.terms),
                                               Raw(table.factors)}));
    index.firsts = static_cast<const int64_t*>(at[0]);
    const bool only_squares = table.factors.size() == 1 && table.divisor == 1 &&
                              std::ranges::none_of(table.rows, &SumRow::out);
    return uploader_.Launched(cuda::LaunchSum({.index = index,
                                               .rows = static_cast<const SumRow*>(at[1]),
                                               .terms = static_cast<const void* const*>(at[2]),
                                               .factors = static_cast<const float*>(at[3]),
                                               .ranks = static_cast<int>(table.factors.size()),
                                               .loss_scale = table.loss_scale,
                                               .divisor = table.divisor,
                                               .squares = table.squares,
                                               .only_squares = only_squares},
                                              device_.stream()));
  }

  absl::Status Decide(const DecisionTable& table) override {
    const ScopedCudaDevice scope(device_.id().index);
    GW_ASSIGN(const auto at, uploader_.Upload({Raw(table.groups), Raw(table.rows)}));
    return uploader_.Launched(cuda::LaunchDecide({.terms = table.terms,
                                                  .groups = static_cast<const GroupOptions*>(at[0]),
                                                  .rows = static_cast<const DecisionRow*>(at[1]),
                                                  .count = static_cast<int>(table.rows.size()),
                                                  .ledger = table.ledger,
                                                  .skips = table.skips},
                                                 device_.stream()));
  }

  // A kernel for each kind needs fewer registers than one for all, and a job seldom has two kinds.
  absl::Status Update(const std::vector<UpdateRow>& rows) override {
    const ScopedCudaDevice scope(device_.id().index);
    std::vector<UpdateKind> kinds;
    for (const UpdateRow& row : rows) {
      if (std::ranges::find(kinds, row.kind) == kinds.end()) kinds.push_back(row.kind);
    }
    if (kinds.size() == 1) return UpdateAlike(rows);
    for (const UpdateKind kind : kinds) {
      std::vector<UpdateRow> alike;
      std::ranges::copy_if(rows, std::back_inserter(alike),
                           [&](const UpdateRow& row) { return row.kind == kind; });
      GW_TRY(UpdateAlike(alike));
    }
    return absl::OkStatus();
  }

  absl::Status Combine(const Arithmetic& arithmetic, std::span<const Operand> operands,
                       std::byte* out, int64_t count) override {
    const ScopedCudaDevice scope(device_.id().index);
    GW_ASSIGN(const auto at, uploader_.Upload({std::as_bytes(operands)}));
    return uploader_.Launched(cuda::LaunchCombine({.arithmetic = arithmetic,
                                                   .operands = static_cast<const Operand*>(at[0]),
                                                   .sources = static_cast<int>(operands.size()),
                                                   .out = out,
                                                   .count = count},
                                                  device_.stream()));
  }

 private:
  absl::Status UpdateAlike(const std::vector<UpdateRow>& rows) {
    cuda::BlockIndex index = NumberBlocks(rows);
    GW_ASSIGN(const auto at, uploader_.Upload({Raw(firsts_), Raw(rows)}));
    index.firsts = static_cast<const int64_t*>(at[0]);
    return uploader_.Launched(cuda::LaunchUpdate(
        rows[0].kind, index, static_cast<const UpdateRow*>(at[1]), device_.stream()));
  }

  // Fills firsts_.
  template <class Row>
  cuda::BlockIndex NumberBlocks(const std::vector<Row>& rows) {
    firsts_.clear();
    int64_t blocks = 0;
    for (const Row& row : rows) {
      firsts_.push_back(blocks);
      blocks += RoundUp(row.count, kBlockElements) / kBlockElements;
    }
    return {.firsts = nullptr, .rows = static_cast<int>(rows.size()), .blocks = blocks};
  }

  CudaDevice& device_;
  cuda::TableUploader uploader_;
  std::vector<int64_t> firsts_;
};

}  // namespace

std::unique_ptr<Kernels> MakeCudaKernels(CudaDevice& device) {
  return std::make_unique<CudaKernels>(device);
}

}  // namespace gradweld
