#pragma once

#include <memory>
#include <vector>

#include "common/device/device.h"
#include "worker/kernels/reduce.h"
#include "worker/kernels/tables.h"

namespace gradweld {

// Functions over tables of slices, which run in the Device's order. Not thread-safe.
class Kernels {
 public:
  static std::unique_ptr<Kernels> For(Device& device);
  virtual ~Kernels() = default;

  virtual absl::Status Sum(const SumTable& table) = 0;
  // Writes the ledger's report, clears its squares, counts a skip, and advances each row's header.
  virtual absl::Status Decide(const DecisionTable& table) = 0;
  // Makes one trip through gradient, weight and state, as each row's header says.
  virtual absl::Status Update(const std::vector<UpdateRow>& rows) = 0;
  // See worker/kernels/cpu/combine.h. On a GPU the operands must be aligned to their elements.
  virtual absl::Status Combine(const Arithmetic& arithmetic, std::span<const Operand> operands,
                               std::byte* out, int64_t count) = 0;
};

}  // namespace gradweld
