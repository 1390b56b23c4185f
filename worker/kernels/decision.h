#pragma once

// What is settled once a step, before any element is touched: whether to skip, how far to clip,
// and each slice's coefficients. It runs where the state lives, so a GPU step needs no host.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "common/core/exact_sum.h"
#include "common/core/optimizer.h"
#include "common/core/portable.h"

namespace gradweld {

// The scalars of one slice's update. They are worked out in double, as torch does.
template <class Real>
struct Coefficients {
  bool nesterov;
  Real unscale;    // Removes the loss scale.
  Real clip;       // Negative to maximize.
  Real l2;         // Decay that is added to the gradient.
  Real shrink;     // Decoupled decay, as a factor on the weight.
  Real step_size;  // Negative, and with Adam's first bias correction.
  Real keep1;      // The first moment's weight in its next value,
  Real take1;      // and the gradient's.
  Real keep2;      // Likewise for the second moment.
  Real take2;
  Real root_correction;  // One over the root of Adam's second bias correction.
  Real eps;
};

// Kept beside each slice's state.
struct SliceHeader {
  template <class Real>
  GW_PORTABLE const Coefficients<Real>& For() const {
    if constexpr (std::is_same_v<Real, double>) {
      return wide;
    } else {
      return narrow;
    }
  }

  // Adam's count, or for SGD 1 once its momentum is seeded. Before that it is 0 while the slice has
  // no state, and negative once it may have some.
  int64_t steps;
  float shown_steps;  // As torch has them, for a trainer that borrows the state.
  bool skipped;
  Coefficients<float> narrow;
  Coefficients<double> wide;  // Instead, for float64 weights.
};

// Kept beside each lane's state.
struct Ledger {
  ExactSum squares;  // Of the gradient. Zero between steps.
  StepReport report;
};

// The pointers are to device memory, and may be null.
struct StepTerms {
  Rule rule = Rule::kAdam;
  bool clips = false;
  double max_grad_norm = 0;
  bool found_inf = false;
  const float* found_inf_on_device = nullptr;
  float unscale = 1;
  const float* loss_scale_on_device = nullptr;
  bool scaled_squares = false;  // They have yet to be unscaled, and show whether it overflowed.
};

GW_PORTABLE float Unscale(float factor, const float* loss_scale) {
  return loss_scale == nullptr ? factor : factor / *loss_scale;
}

GW_PORTABLE StepReport Judge(const StepTerms& terms, const ExactSum& squares) {
  const bool found_inf =
      terms.found_inf || (terms.found_inf_on_device != nullptr && *terms.found_inf_on_device != 0);
  StepReport report{.grad_norm = 0, .clip_factor = 1, .skipped = found_inf ? 1U : 0U};
  if (terms.scaled_squares && !(squares.Value() < INFINITY)) report.skipped = 1;
  if (!terms.clips) return report;
  report.grad_norm = sqrt(squares.Value()) * (terms.scaled_squares ? terms.unscale : 1);
  if (report.grad_norm < INFINITY) {
    report.clip_factor = fmin(1., terms.max_grad_norm / (report.grad_norm + 1e-6));
  } else {
    report.skipped = 1;
  }
  return report;
}

template <class Real>
GW_PORTABLE void CountStep(const StepTerms& terms, const StepReport& report,
                           const GroupOptions& group, int64_t& steps, Coefficients<Real>& c) {
  const bool decoupled = terms.rule == Rule::kAdam && group.decoupled_weight_decay;
  c.unscale = Unscale(terms.unscale, terms.loss_scale_on_device);
  c.clip = static_cast<Real>(group.maximize ? -report.clip_factor : report.clip_factor);
  c.l2 = static_cast<Real>(decoupled ? 0 : group.weight_decay);
  c.shrink = static_cast<Real>(decoupled ? 1 - group.lr * group.weight_decay : 1);
  if (terms.rule == Rule::kSgd) {
    // The first step with momentum seeds the buffer, which is still zero.
    const bool seeds = steps < 1;
    if (seeds) steps = group.momentum != 0 ? 1 : -1;
    c.nesterov = group.nesterov;
    c.step_size = static_cast<Real>(-group.lr);
    c.keep1 = static_cast<Real>(group.momentum);
    c.take1 = static_cast<Real>(seeds ? 1 : 1 - group.dampening);
    return;
  }
  steps = steps < 1 ? 1 : steps + 1;
  const auto step = static_cast<double>(steps);
  c.step_size = static_cast<Real>(-group.lr / (1 - pow(group.beta1, step)));
  c.keep1 = static_cast<Real>(group.beta1);
  c.take1 = static_cast<Real>(1 - group.beta1);
  c.keep2 = static_cast<Real>(group.beta2);
  c.take2 = static_cast<Real>(1 - group.beta2);
  c.root_correction = static_cast<Real>(1 / sqrt(1 - pow(group.beta2, step)));
  c.eps = static_cast<Real>(group.eps);
}

// Counts the step, unless it is skipped, and sets the coefficients for it.
GW_PORTABLE void Advance(const StepTerms& terms, const StepReport& report,
                         const GroupOptions& group, bool wide, SliceHeader& header) {
  header.skipped = report.skipped != 0;
  if (header.skipped) return;
  wide ? CountStep(terms, report, group, header.steps, header.wide)
       : CountStep(terms, report, group, header.steps, header.narrow);
  header.shown_steps = static_cast<float>(header.steps);
}

}  // namespace gradweld
