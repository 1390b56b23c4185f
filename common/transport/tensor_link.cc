#include "common/transport/tensor_link.h"

#include <vector>

namespace gradweld {
namespace {

class StagedLink final : public Link {
 public:
  StagedLink(Link& inner, Device& device)
      : Link(inner.stream(), inner.transport(), inner.window()), inner_(inner), device_(device) {}

  bool TrySend(Pieces pieces) override {
    if (lends()) return Forward(inner_.TrySend(pieces));
    if (outgoing_.empty() && !Check(Download(pieces))) return false;
    if (!Forward(inner_.TrySend(outgoing_))) return false;
    outgoing_.clear();
    return true;
  }

  bool TryReceive(Pieces pieces) override {
    incoming_.assign(pieces.begin(), pieces.end());
    return Forward(inner_.TryBorrow(incoming_)) && Check(Scatter(pieces));
  }

  bool TryBorrow(std::span<Bytes> views) override {
    return Forward(inner_.TryBorrow(views)) && (lends() || Check(Upload(views)));
  }

  void Release() override {
    if (lends()) inner_.Release();
  }

  int64_t buffer_bytes() const override {
    return lends() ? 0 : inner_.buffer_bytes() + 2 * window();
  }

 private:
  bool Check(const absl::Status& status) { return status.ok() || Fail(status); }
  bool Forward(bool done) { return done || Fail(inner_.status()); }

  absl::Status Download(Pieces pieces) {
    if (staging_.size() == 0) {
      GW_ASSIGN(staging_, device_.AllocateStaging(window()));
    }
    outgoing_.assign(pieces.begin(), pieces.end());
    Pack(outgoing_, staging_.data());
    for (size_t i = 0; i < pieces.size(); ++i) {
      GW_TRY(device_.Copy(outgoing_[i].data(), pieces[i].data(), std::ssize(pieces[i])));
    }
    return device_.Synchronize();
  }

  // Lent memory needs no wait: both ends queue their work on the same CUDA stream.
  absl::Status Scatter(Pieces pieces) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].data() == incoming_[i].data()) continue;
      GW_TRY(device_.Copy(pieces[i].data(), incoming_[i].data(), std::ssize(pieces[i])));
    }
    if (!lends()) GW_TRY(device_.Synchronize());
    inner_.Release();
    return absl::OkStatus();
  }

  absl::Status Upload(std::span<Bytes> views) {
    if (landing_.size() == 0) {
      GW_ASSIGN(landing_, device_.Allocate(window()));
    }
    GW_TRY(device_.CopyNow(landing_.data(), views.front().data(), PackedSize(views)));
    inner_.Release();
    Pack(views, landing_.data());
    return absl::OkStatus();
  }

  Link& inner_;
  Device& device_;
  Buffer staging_;  // Pinned host memory.
  Buffer landing_;  // Device memory.
  std::vector<Bytes> outgoing_;
  std::vector<Bytes> incoming_;
};

}  // namespace

TensorLink::TensorLink(std::unique_ptr<Link> link, Device& device) : host_(std::move(link)) {
  if (device.id().kind != DeviceId::kCpu) staged_ = std::make_unique<StagedLink>(*host_, device);
}

}  // namespace gradweld
