#pragma once

#include <cstdint>

namespace gradweld {

// The numbers are those of gradweld.v1.Rule. AdamW is Adam with decoupled decay.
enum class Rule : uint8_t { kAdam, kSgd };

// A parameter's state is up to four planes: three moments, then a 16-bit weight's master copy.
// Adam's moments are exp_avg, exp_avg_sq and max_exp_avg_sq; SGD's one is its momentum buffer.
inline constexpr int kMaxMoments = 3;
inline constexpr int kMasterPlane = kMaxMoments;
inline constexpr int kPlanes = kMaxMoments + 1;

// One parameter group's settings, under the names that torch.optim gives them.
struct GroupOptions {
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double momentum = 0;
  double dampening = 0;
  bool decoupled_weight_decay = false;
  bool amsgrad = false;
  bool nesterov = false;
  bool maximize = false;

  // Calls `visit(name, pointer to member)` for every setting.
  template <class Visit>
  static void ForEach(Visit visit) {
    visit("lr", &GroupOptions::lr);
    visit("weight_decay", &GroupOptions::weight_decay);
    visit("beta1", &GroupOptions::beta1);
    visit("beta2", &GroupOptions::beta2);
    visit("eps", &GroupOptions::eps);
    visit("momentum", &GroupOptions::momentum);
    visit("dampening", &GroupOptions::dampening);
    visit("decoupled_weight_decay", &GroupOptions::decoupled_weight_decay);
    visit("amsgrad", &GroupOptions::amsgrad);
    visit("nesterov", &GroupOptions::nesterov);
    visit("maximize", &GroupOptions::maximize);
  }

  template <class Archive>
  void Fields(Archive& archive) {
    ForEach([&](const char* /*name*/, auto member) { archive(this->*member); });
  }
};

// Each has its own loop in the kernels, which touches only the planes that it needs.
enum class Variant : uint8_t { kSgd, kSgdMomentum, kAdam, kAmsgrad };

constexpr Variant VariantOf(Rule rule, const GroupOptions& group) {
  if (rule == Rule::kSgd) return group.momentum == 0 ? Variant::kSgd : Variant::kSgdMomentum;
  return group.amsgrad ? Variant::kAmsgrad : Variant::kAdam;
}

constexpr int MomentsOf(Variant variant) {
  if (variant == Variant::kAmsgrad) return 3;
  if (variant == Variant::kAdam) return 2;
  return variant == Variant::kSgdMomentum ? 1 : 0;
}

constexpr int MomentsNeeded(Rule rule, const GroupOptions& group) {
  return MomentsOf(VariantOf(rule, group));
}

// What a step decided. The norm is measured only by steps that clip.
struct StepReport {
  double grad_norm;
  double clip_factor;
  uint32_t skipped;
};

}  // namespace gradweld
