// The optimizers' arithmetic, written once for Highway's vectors and for CUDA's scalars.
//
// This has no include guard, because it is compiled once for each instruction set. Include it
// inside a namespace, after worker/kernels/decision.h and after defining:
//   GW_RULE   the attributes of an inline function
//   Splat     which makes a V, one or more lanes, of a float and of a double
//   Mul, Div, Sub, MulAdd, Sqrt and Max on both kinds of V. MulAdd(a, b, c) is a * b + c.
//   WhereEqual(a, b, yes, no)

// The trainer's weight is the truth: a master copy stands only where it still rounds to it.
template <class V>
GW_RULE V RefreshMaster(V master, V rounded_master, V weight) {
  return WhereEqual(rounded_master, weight, master, weight);
}

// Updates a weight and its moments. Moments that the variant does not have are left alone.
template <Variant kVariant, class Real, class V>
GW_RULE void ApplyRule(const Coefficients<Real>& c, V gradient, V& weight, V& first, V& second,
                       V& largest_second) {
  V g = Mul(Mul(gradient, Splat(c.unscale)), Splat(c.clip));
  if (c.l2 != 0) g = MulAdd(Splat(c.l2), weight, g);

  V direction = g;
  if constexpr (kVariant == Variant::kSgdMomentum) {
    first = MulAdd(Splat(c.take1), g, Mul(Splat(c.keep1), first));
    direction = c.nesterov ? MulAdd(Splat(c.keep1), first, g) : first;
  } else if constexpr (kVariant != Variant::kSgd) {
    // Interpolating from the nearer end keeps the result exact for any beta, as torch.lerp does.
    const V gap = Sub(g, first);
    first = c.take1 < 0.5F ? MulAdd(Splat(c.take1), gap, first) : MulAdd(Splat(-c.keep1), gap, g);
    second = MulAdd(Mul(Splat(c.take2), g), g, Mul(Splat(c.keep2), second));
    V spread = second;
    if constexpr (kVariant == Variant::kAmsgrad)
      spread = largest_second = Max(largest_second, second);
    direction = Div(first, MulAdd(Sqrt(spread), Splat(c.root_correction), Splat(c.eps)));
  }
  weight = MulAdd(Splat(c.step_size), direction, Mul(weight, Splat(c.shrink)));
}

// A sum starts from -0, the one value that leaves every term as it is.
template <class Real>
GW_RULE auto EmptySum() {
  return Splat(static_cast<Real>(-0.0));
}

template <class Real, class V>
GW_RULE V AddTerm(V sum, V term, Real factor) {
  return MulAdd(term, Splat(factor), sum);
}

template <class Real, class V>
GW_RULE V FinishSum(V sum, Real divisor) {
  return divisor == 1 ? sum : Div(sum, Splat(divisor));
}
