#include "client/collectives/layout.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradweld {
namespace {

Claim ClaimOf(const Tensor& tensor, bool writes) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if (tensor.strides.empty()) return {address, address + tensor.spec.bytes(), writes};
  const int64_t size = SizeOf(tensor.spec.dtype);
  Claim claim{address, address + size, writes};
  for (size_t i = 0; i < tensor.strides.size(); ++i) {
    const int64_t reach = (tensor.spec.shape[i] - 1) * tensor.strides[i] * size;
    (reach < 0 ? claim.begin : claim.end) += reach;
  }
  claim.gapped = std::cmp_greater(claim.end - claim.begin, tensor.spec.bytes());
  return claim;
}

// Whether its elements fill a run of memory from its address, in some order.
bool IsDense(const Tensor& tensor) {
  if (tensor.strides.empty()) return true;
  if (!tensor.spec.Valid() || tensor.strides.size() != tensor.spec.shape.size()) return false;
  std::vector dimensions = StridedCopy::DimensionsOf(tensor.spec.shape, tensor.strides, 1);
  std::ranges::sort(dimensions, {}, &StridedCopy::Dimension::stride);
  int64_t expected = 1;
  return std::ranges::all_of(dimensions, [&](const StridedCopy::Dimension& each) {
    return each.count == 1 || each.stride == std::exchange(expected, expected * each.count);
  });
}

// Whether one that writes meets one that reads, or with `among_writes` another that writes.
bool AnyMeet(std::vector<Claim> claims, bool among_writes) {
  std::ranges::sort(claims, {}, &Claim::begin);
  std::array<Claim, 2> furthest;  // Of those so far that read, and of those that write.
  for (const Claim& claim : claims) {
    if (claim.Meets(furthest[among_writes == claim.writes ? 1 : 0])) return true;
    if (Claim& own = furthest[claim.writes ? 1 : 0]; claim.end > own.end) own = claim;
  }
  return false;
}

Extent Concatenate(const std::vector<Tensor>& tensors) {
  Extent extent;
  for (const Tensor& each : tensors) extent.Append({each.data, each.spec.bytes(), each.device});
  return extent;
}

std::vector<TensorSpec> SpecsOf(const std::vector<Tensor>& tensors) {
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const Tensor& tensor : tensors) specs.push_back(tensor.spec);
  return specs;
}

class Describer {
 public:
  Describer(CollectiveRequest& request, int rank, int ranks)
      : request_(request), row_(RowOf(request.collective)), rank_(rank), ranks_(ranks) {}

  absl::StatusOr<Layout> Run() {
    const bool gives = row_.Gives(request_.IsRoot(rank_));
    const bool takes = row_.Takes(request_.IsRoot(rank_));
    Signature& signature = layout_.signature = {request_.collective};
    if (row_.reduces()) signature.reduction = request_.reduction, signature.scale = request_.scale;
    if (row_.sources != Side::kNobody)
      GW_TRY(row_.in_place() ? InPlace(gives, takes) : Apart(gives, takes));
    return std::move(layout_);
  }

 private:
  absl::Status InPlace(bool gives, bool takes) {
    auto& tensors = request_.collective == Collective::kRecv ? request_.outputs : request_.inputs;
    NoteMemoryOrder(tensors);
    GW_TRY(Admit(tensors, gives, takes));
    if (row_.reduces() && tensors.size() > 1 && AnyMeet(layout_.claims, /*among_writes=*/true)) {
      return Invalid("two of its tensors share memory");
    }
    layout_.signature.tensors = SpecsOf(tensors);
    if (gives) layout_.inputs = Concatenate(tensors);
    if (takes) layout_.outputs = gives ? layout_.inputs : Concatenate(tensors);
    return absl::OkStatus();
  }

  // Ranks whose tensors are permuted alike, such as channels-last ones, need no stand-ins.
  void NoteMemoryOrder(const std::vector<Tensor>& tensors) {
    const auto contiguous = [](const Tensor& tensor) { return tensor.strides.empty(); };
    if (std::ranges::all_of(tensors, contiguous) || !std::ranges::all_of(tensors, IsDense)) return;
    std::vector<int64_t>& order = layout_.signature.memory_order;
    for (const Tensor& tensor : tensors) {
      order.push_back(std::ssize(tensor.strides));
      order.insert(order.end(), tensor.strides.begin(), tensor.strides.end());
    }
    layout_.as_stored = Concatenate(tensors);
  }

  absl::Status Apart(bool gives, bool takes) {
    if (!gives) request_.inputs.clear();
    if (!takes) request_.outputs.clear();
    GW_TRY(Admit(request_.inputs, true, false));
    GW_TRY(Admit(request_.outputs, false, true));
    GW_TRY(Arrange(gives, takes));
    if (!AnyMeet(layout_.claims, /*among_writes=*/false) || OwnPartIsInItsPlace()) {
      return absl::OkStatus();
    }
    for (Tensor& input : request_.inputs) GW_TRY(Replace(input, true, false));
    return Arrange(gives, takes);
  }

  absl::Status Admit(std::vector<Tensor>& tensors, bool read, bool written) {
    for (Tensor& tensor : tensors) {
      if (!tensor.spec.Valid()) return Invalid("a tensor has an invalid dtype or shape");
      if (tensor.spec.bytes() == 0) continue;
      const bool on_gpu = tensor.device.kind != DeviceId::kCpu;
      if (on_gpu &&
          std::exchange(layout_.gpu, tensor.device).value_or(tensor.device) != tensor.device) {
        return Invalid("its tensors are on more than one GPU");
      }
      if (!tensor.strides.empty() && tensor.strides.size() != tensor.spec.shape.size()) {
        return Invalid("a tensor needs a stride for each dimension, or none");
      }
      for (size_t i = 0; written && !read && i < tensor.strides.size(); ++i) {
        if (tensor.strides[i] == 0 && tensor.spec.shape[i] > 1) {
          return Invalid("a tensor that it must write is expanded, so its elements share memory");
        }
      }
      layout_.claims.push_back(ClaimOf(tensor, written));
      if (!tensor.strides.empty()) GW_TRY(Replace(tensor, read, written));
    }
    return absl::OkStatus();
  }

  absl::Status Replace(Tensor& tensor, bool read, bool written) {
    if (tensor.spec.bytes() == 0) return absl::OkStatus();
    GW_ASSIGN(StandIn stand_in, StandIn::For(tensor, read, written));
    layout_.stand_ins.push_back(std::move(stand_in));
    return absl::OkStatus();
  }

  absl::Status Arrange(bool gives, bool takes) {
    if (row_.sources == row_.sinks) return ArrangeAllToAll();
    Signature& signature = layout_.signature;
    const bool gathers = row_.sources == Side::kEach;
    const std::vector<Tensor>& own = gathers ? request_.inputs : request_.outputs;
    signature.tensors = SpecsOf(own);
    (gathers ? layout_.inputs : layout_.outputs) = Concatenate(own);
    if (gathers ? !takes : !gives) return absl::OkStatus();
    GW_ASSIGN((gathers ? layout_.outputs : layout_.inputs),
              AllParts(own, gathers ? request_.outputs : request_.inputs,
                       gathers ? signature.receives : signature.sends));
    return absl::OkStatus();
  }

  // Fills in `parts` if they are not all like the rank's own.
  absl::StatusOr<Extent> AllParts(const std::vector<Tensor>& own, const std::vector<Tensor>& all,
                                  std::vector<TensorSpec>& parts) const {
    const bool listed = all.size() == own.size() * ranks_;
    if (!listed && all.size() != own.size()) {
      return Invalid("it has ", all.size(), " tensors for the parts of ", ranks_,
                     " ranks, and needs ", own.size() * ranks_, " or ", own.size());
    }
    if (listed && own.size() == 1 && ranks_ > 1) {
      if (std::ranges::count(all, own[0].spec, &Tensor::spec) != ranks_) parts = SpecsOf(all);
      return Concatenate(all);
    }
    for (size_t i = 0; i < all.size(); ++i) {
      const TensorSpec& part = own[i % own.size()].spec;
      const int holds = listed ? 1 : ranks_;
      if (all[i].spec.dtype != part.dtype || all[i].spec.count() != part.count() * holds) {
        return Invalid(Describe(all[i].spec), " does not hold ", holds,
                       holds == 1 ? " part of " : " parts of ", Describe(part));
      }
    }
    if (listed || own.size() == 1) return Concatenate(all);
    Extent extent;
    for (int rank = 0; rank < ranks_; ++rank) {
      for (size_t i = 0; i < own.size(); ++i) {
        const int64_t bytes = own[i].spec.bytes();
        extent.Append({all[i].data + rank * bytes, bytes, all[i].device});
      }
    }
    return extent;
  }

  absl::Status ArrangeAllToAll() {
    const std::vector<Tensor>& inputs = request_.inputs;
    const std::vector<Tensor>& outputs = request_.outputs;
    Signature& signature = layout_.signature;
    GW_ASSIGN(signature.sends, Split(inputs, request_.input_splits));
    GW_ASSIGN(signature.receives, Split(outputs, request_.output_splits));
    signature.tensors = {inputs[0].spec};
    if (inputs.size() + outputs.size() == 2 && request_.input_splits.empty() &&
        request_.output_splits.empty() && signature.sends[0] == signature.receives[0]) {
      signature.sends = signature.receives = {};
    }
    layout_.inputs = Concatenate(inputs);
    layout_.outputs = Concatenate(outputs);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<TensorSpec>> Split(const std::vector<Tensor>& tensors,
                                                const std::vector<int64_t>& splits) const {
    if (splits.empty() && std::ssize(tensors) == ranks_) return SpecsOf(tensors);
    if (tensors.size() != 1) {
      return Invalid("it has ", tensors.size(), " tensors, and needs one or one for each of ",
                     ranks_, " ranks");
    }
    const TensorSpec& whole = tensors[0].spec;
    const int64_t rows = whole.shape.empty() ? 1 : whole.shape[0];
    const std::vector<int64_t> each = splits.empty() ? std::vector(ranks_, rows / ranks_) : splits;
    const auto within = [&](int64_t part) { return part >= 0 && part <= rows; };
    if (std::ssize(each) != ranks_ || !std::ranges::all_of(each, within) ||
        std::accumulate(each.begin(), each.end(), int64_t{0}) != rows) {
      return Invalid("the rows of ", Describe(whole), " cannot be split among ", ranks_, " ranks ",
                     splits.empty() ? "equally" : "as [" + absl::StrJoin(splits, ", ") + "]");
    }
    std::vector<TensorSpec> parts;
    parts.reserve(each.size());
    for (const int64_t part : each) {
      parts.push_back({whole.dtype, {rows == 0 ? 0 : whole.count() / rows * part}});
    }
    return parts;
  }

  // Such an overlap is harmless, and is how sharded models gather their weights.
  bool OwnPartIsInItsPlace() const {
    const Signature& signature = layout_.signature;
    if (row_.sources == row_.sinks || !signature.sends.empty() || !signature.receives.empty()) {
      return false;
    }
    const bool gathers = row_.sources == Side::kEach;
    std::vector<Claim> parts;
    for (const Tensor& part : gathers ? request_.outputs : request_.inputs) {
      if (part.spec.bytes() > 0) parts.push_back(ClaimOf(part, true));
    }
    if (AnyMeet(std::move(parts), /*among_writes=*/true)) return false;
    const Extent& own = gathers ? layout_.inputs : layout_.outputs;
    const Extent& all = gathers ? layout_.outputs : layout_.inputs;
    for (int64_t at = 0; at < own.size();) {
      const Extent::Piece piece = own.At(at, own.size());
      const Extent::Piece place = all.At(rank_ * own.size() + at, piece.size);
      if (place.data != piece.data) return false;
      at += place.size;
    }
    return true;
  }

  CollectiveRequest& request_;
  const CollectiveRow& row_;
  const int rank_;
  const int ranks_;
  Layout layout_;
};

}  // namespace

absl::Status Layout::Fill(Copier& copier) const {
  for (const StandIn& stand_in : stand_ins) GW_TRY(stand_in.Fill(copier));
  return copier.Finish();
}

absl::Status Layout::Deliver(Copier& copier) const {
  for (const StandIn& stand_in : stand_ins) GW_TRY(stand_in.Deliver(copier));
  return copier.Finish();
}

void Layout::UseAsStored() {
  stand_ins.clear();
  inputs = outputs = as_stored;
}

absl::StatusOr<Layout> Layout::Of(CollectiveRequest& request, int rank, int ranks) {
  if (std::max(request.inputs.size(), request.outputs.size()) > kMaxTensors) {
    return Invalid("it is over the limit of ", kMaxTensors, " tensors");
  }
  return Describer(request, rank, ranks).Run();
}

}  // namespace gradweld
