// Kernels::Update for one Highway target. Included inside that target's namespace.

// Updates kPaddingElements elements, whose state starts at `at` in the row's planes.
template <Variant kVariant, class Weight, class Gradient>
HWY_INLINE void UpdateRound(const Coefficients& c, const UpdateRow& row, int64_t at,
                            const typename Gradient::Element* gradients,
                            typename Weight::Element* weights) {
  constexpr bool kHasMaster = !std::is_same_v<Weight, Float32>;
  for (int64_t i = 0; i < kPaddingElements; i += kLanes) {
    V weight = Weight::Load(weights + i);
    if constexpr (kHasMaster) {
      const V master = Float32::Load(row.planes[kMasterPlane] + at + i);
      weight = RefreshMaster(master, Weight::Round(master), weight);
    }
    V moments[kMaxMoments] = {};
    for (int m = 0; m < MomentsOf(kVariant); ++m)
      moments[m] = Float32::Load(row.planes[m] + at + i);
    ApplyRule<kVariant>(c, Gradient::Load(gradients + i), weight, moments[0], moments[1],
                        moments[2]);
    for (int m = 0; m < MomentsOf(kVariant); ++m)
      Float32::Store(moments[m], row.planes[m] + at + i);
    if constexpr (kHasMaster) Float32::Store(weight, row.planes[kMasterPlane] + at + i);
    Weight::Store(weight, weights + i);
  }
}

// The row and its coefficients are copied, so that the stores cannot be taken to change them.
template <Variant kVariant, class Weight, class Gradient>
void UpdateAll(const UpdateRow row) {
  constexpr int64_t kAhead = 512;
  const Coefficients c = row.header->next;
  const auto* gradients = static_cast<const typename Gradient::Element*>(row.gradient);
  auto* weights = static_cast<typename Weight::Element*>(row.weight);
  int64_t at = 0;
  for (; at + kPaddingElements <= row.count; at += kPaddingElements) {
    PrefetchAhead<kAhead>(gradients + at);
    PrefetchAhead<kAhead>(weights + at);
    for (int m = 0; m < MomentsOf(kVariant); ++m) PrefetchAhead<kAhead>(row.planes[m] + at);
    if constexpr (!std::is_same_v<Weight, Float32>)
      PrefetchAhead<kAhead>(row.planes[kMasterPlane] + at);
    UpdateRound<kVariant, Weight, Gradient>(c, row, at, gradients + at, weights + at);
  }
  if (const int64_t left = row.count - at; left > 0) {
    const Padded<Gradient> last_gradients(gradients + at, left);
    Padded<Weight> last_weights(weights + at, left);
    UpdateRound<kVariant, Weight, Gradient>(c, row, at, last_gradients.elements,
                                            last_weights.elements);
    last_weights.CopyTo(weights + at, left);
  }
}

inline void UpdateRows(const std::vector<UpdateRow>& rows) {
  for (const UpdateRow& row : rows) {
    if (row.header->next.skipped) continue;
    DispatchUpdate<Float32, BFloat16, Float16>(
        row.kind, [&]<Variant kVariant, class Weight, class Gradient>() {
          UpdateAll<kVariant, Weight, Gradient>(row);
        });
  }
}
