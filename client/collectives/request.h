#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/collective/collective.h"
#include "common/device/device.h"

namespace gradweld {

struct Tensor {
  TensorSpec spec;
  std::byte* data = nullptr;
  DeviceId device;
  // In elements. Empty if it is contiguous.
  std::vector<int64_t> strides;
};

// One rank's side of a collective. Several tensors are one operation.
//
//                                  inputs                    outputs
//   all_reduce, reduce, broadcast  replaced by the results   none
//   send                           what is sent              none
//   recv                           none                      what is received
//   all_gather, gather             its own part              all parts (gather: on the root)
//   reduce_scatter, scatter        all parts (scatter: root) its own part
//   all_to_all                     a part for each rank      a part from each rank
//
// "All parts" of k tensors are either k tensors that hold the ranks' parts one after the other, or
// k for each rank in turn. Parts may differ between ranks if k is 1.
struct CollectiveRequest {
  Collective collective = Collective::kBarrier;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  Reduction reduction = Reduction::kSum;
  double scale = 1;  // Multiplies a sum.
  int root = 0;      // For send and recv, the other rank, or kAnyRank.
  int32_t tag = 0;   // Of a send or a recv.
  // For an all_to_all of one tensor: the rows of each part. Empty for equal parts.
  std::vector<int64_t> input_splits;
  std::vector<int64_t> output_splits;

  // Ranks may submit operations of different names in any order.
  std::string name;
  int32_t priority = 0;                   // Lower runs first.
  std::optional<absl::Duration> timeout;  // For the other ranks, from when this one waits.
  uint64_t cuda_stream = 0;               // It starts after what is queued there.
  bool waited = false;                    // The caller goes straight on to wait for it.
  // Something wrong that the caller has found. All ranks get it as their error.
  std::string defect;

  bool IsRoot(int rank) const {
    return RowOf(collective).pairwise() ? collective == Collective::kSend : root == rank;
  }
};

}  // namespace gradweld
