// Loads and stores that widen to the precision of the arithmetic and narrow from it, for one
// Highway target. Like rules-inl.h, this is included inside each target's namespace.

namespace hn = hwy::HWY_NAMESPACE;

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
using Words = hn::Rebind<uint32_t, D>;
using HalfWords = hn::Rebind<uint16_t, D>;
inline constexpr int64_t kLanes = hn::MaxLanes(D());

HWY_INLINE V Splat(float value) { return hn::Set(D(), value); }
HWY_INLINE auto Splat(double value) { return hn::Set(hn::ScalableTag<double>(), value); }
HWY_INLINE V WhereEqual(V a, V b, V yes, V no) { return hn::IfThenElse(hn::Eq(a, b), yes, no); }

// Each format has Element, Load and Store, and the 16-bit ones Round, which is a Store followed by
// a Load. Narrowing rounds to nearest even, as torch does.
template <class Real>
struct Native {
  using Element = Real;
  using Tag = hn::ScalableTag<Real>;
  using Vector = hn::Vec<Tag>;
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());

  static HWY_INLINE Vector Load(const Element* from) { return hn::LoadU(Tag(), from); }
  static HWY_INLINE void Store(Vector value, Element* to) { hn::StoreU(value, Tag(), to); }
};

using Float32 = Native<float>;
using Float64 = Native<double>;

// The format of a format's state and arithmetic.
template <class Format>
using Precision = std::conditional_t<std::is_same_v<Format, Float64>, Float64, Float32>;

// Highway's own conversion truncates.
struct BFloat16 {
  using Element = uint16_t;

  static HWY_INLINE V Load(const Element* from) {
    const auto words = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), from));
    return hn::BitCast(D(), hn::ShiftLeft<16>(words));
  }

  static HWY_INLINE V Round(V value) {
    const auto bits = hn::BitCast(Words(), value);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const auto carried = hn::Add(bits, hn::Add(odd, hn::Set(Words(), 0x7fff)));
    const V rounded = hn::BitCast(D(), hn::And(carried, hn::Set(Words(), 0xffff0000)));
    return WhereEqual(value, value, rounded, Splat(NAN));
  }

  static HWY_INLINE void Store(V value, Element* to) {
    const auto high = hn::ShiftRight<16>(hn::BitCast(Words(), Round(value)));
    hn::StoreU(hn::DemoteTo(HalfWords(), hn::BitCast(hn::RebindToSigned<Words>(), high)),
               HalfWords(), to);
  }
};

// Without hardware for it Highway truncates, and knows no infinity, so the compiler converts.
#if HWY_TARGET == HWY_SCALAR
struct Float16 {
#if HWY_ARCH_ARM
  using Element = __fp16;
#else
  using Element = _Float16;
#endif
  static HWY_INLINE V Load(const Element* from) { return Splat(static_cast<float>(*from)); }
  static HWY_INLINE void Store(V value, Element* to) {
    *to = static_cast<Element>(hn::GetLane(value));
  }
  static HWY_INLINE V Round(V value) {
    return Splat(static_cast<float>(static_cast<Element>(hn::GetLane(value))));
  }
};
#else
struct Float16 {
  using Element = hwy::float16_t;
  using Halves = hn::Rebind<Element, D>;
  static HWY_INLINE V Load(const Element* from) {
    return hn::PromoteTo(D(), hn::LoadU(Halves(), from));
  }
  static HWY_INLINE void Store(V value, Element* to) {
    hn::StoreU(hn::DemoteTo(Halves(), value), Halves(), to);
  }
  static HWY_INLINE V Round(V value) { return hn::PromoteTo(D(), hn::DemoteTo(Halves(), value)); }
};
#endif

// Loops take kPaddingElements at a time. In a row's last round a trainer's tensor may have fewer
// left, and a padded copy stands in for it, so that tails get the same arithmetic as bodies.
template <class Format>
struct Padded {
  using Element = typename Format::Element;

  Padded(const Element* from, int64_t count) {
    if (from != nullptr) std::copy_n(from, count, elements);
  }
  void CopyTo(Element* to, int64_t count) const { std::copy_n(elements, count, to); }

  Element elements[kPaddingElements] = {};
};

// Asks for the round that is kAhead elements past `from`, since the processor's own prefetcher
// starts afresh at every page. The non-temporal hint would halve the speed on Intel's.
template <int64_t kAhead, class Element>
HWY_INLINE void PrefetchAhead(const Element* from) {
  for (int64_t i = 0; i < kPaddingElements; i += kCacheLine / sizeof(Element)) {
    hwy::Prefetch(from + kAhead + i);
  }
}
