// Kernels::Update for one Highway target. Included inside that target's namespace.

// Holds copies of a row and its coefficients, so that the stores cannot be taken to change them.
template <Variant kVariant, class Weight, class Gradient>
struct RowUpdate {
  using Exact = Precision<Weight>;
  using Real = typename Exact::Element;
  using Vector = typename Exact::Vector;
  static constexpr bool kHasMaster = !std::is_same_v<Weight, Exact>;

  HWY_INLINE Real* Plane(int plane) const { return static_cast<Real*>(row.planes[plane]); }

  HWY_INLINE void Run() const {
    constexpr int64_t kAhead = 2048 / sizeof(Real);
    const auto* gradients = static_cast<const typename Gradient::Element*>(row.gradient);
    auto* weights = static_cast<typename Weight::Element*>(row.weight);
    int64_t at = 0;
    for (; at + kPaddingElements <= row.count; at += kPaddingElements) {
      PrefetchAhead<kAhead>(gradients + at);
      PrefetchAhead<kAhead>(weights + at);
      for (int m = 0; m < MomentsOf(kVariant); ++m) PrefetchAhead<kAhead>(Plane(m) + at);
      if constexpr (kHasMaster) PrefetchAhead<kAhead>(Plane(kMasterPlane) + at);
      Round(at, gradients + at, weights + at);
    }
    if (const int64_t left = row.count - at; left > 0) {
      const Padded<Gradient> last_gradients(gradients + at, left);
      Padded<Weight> last_weights(weights + at, left);
      Round(at, last_gradients.elements, last_weights.elements);
      last_weights.CopyTo(weights + at, left);
    }
  }

  // Updates kPaddingElements elements, whose state starts at `at` in the row's planes.
  HWY_INLINE void Round(int64_t at, const typename Gradient::Element* gradients,
                        typename Weight::Element* weights) const {
    for (int64_t i = 0; i < kPaddingElements; i += Exact::kWidth) {
      Vector weight = Weight::Load(weights + i);
      if constexpr (kHasMaster) {
        const Vector master = Exact::Load(Plane(kMasterPlane) + at + i);
        weight = RefreshMaster(master, Weight::Round(master), weight);
      }
      Vector moments[kMaxMoments] = {};
      for (int m = 0; m < MomentsOf(kVariant); ++m) moments[m] = Exact::Load(Plane(m) + at + i);
      ApplyRule<kVariant>(c, Gradient::Load(gradients + i), weight, moments[0], moments[1],
                          moments[2]);
      for (int m = 0; m < MomentsOf(kVariant); ++m) Exact::Store(moments[m], Plane(m) + at + i);
      if constexpr (kHasMaster) Exact::Store(weight, Plane(kMasterPlane) + at + i);
      Weight::Store(weight, weights + i);
    }
  }

  UpdateRow row;
  Coefficients<Real> c = row.header->For<Real>();
};

template <Variant kVariant, class Weight, class Gradient>
void UpdateAll(const UpdateRow& row) {
  RowUpdate<kVariant, Weight, Gradient>{row}.Run();
}

inline void UpdateRows(const std::vector<UpdateRow>& rows) {
  for (const UpdateRow& row : rows) {
    if (row.header->skipped) continue;
    DispatchUpdate<Float64, Float32, BFloat16, Float16>(
        row.kind, [&]<Variant kVariant, class Weight, class Gradient>() {
          UpdateAll<kVariant, Weight, Gradient>(row);
        });
  }
}
