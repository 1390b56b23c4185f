#pragma once

// The CUDA kernels' arguments, with every table in device memory.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "worker/kernels/reduce.h"
#include "worker/kernels/tables.h"

namespace gradweld::cuda {

// Numbers the blocks of all rows in one sequence.
struct BlockIndex {
  const int64_t* firsts;  // Each row's first block.
  int rows;
  int64_t blocks;
};

struct SumArguments {
  BlockIndex index;
  const SumRow* rows;
  const void* const* terms;
  const float* factors;
  int ranks;
  const float* loss_scale;
  float divisor;
  ExactSum* squares;
  bool only_squares;  // There is one rank, no divisor and no output.
};

struct DecisionArguments {
  StepTerms terms;
  const GroupOptions* groups;
  const DecisionRow* rows;
  int count;
  Ledger* ledger;
  uint64_t* skips;
};

struct CombineArguments {
  Arithmetic arithmetic;
  const Operand* operands;
  int sources;
  std::byte* out;
  int64_t count;
};

cudaError_t LaunchCombine(const CombineArguments& arguments, cudaStream_t stream);
cudaError_t LaunchSum(const SumArguments& arguments, cudaStream_t stream);
cudaError_t LaunchDecide(const DecisionArguments& arguments, cudaStream_t stream);
// All rows must be of one kind.
cudaError_t LaunchUpdate(UpdateKind kind, const BlockIndex& index, const UpdateRow* rows,
                         cudaStream_t stream);

}  // namespace gradweld::cuda
