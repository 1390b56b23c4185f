// Kernels::Sum for one Highway target. Included inside that target's namespace.

inline constexpr int kVectorsPerRound = kPaddingElements / kLanes;

// Sums one row. A block's squares go into kPaddingElements accumulators whatever the width of a
// vector, so every instruction set that fuses a multiply and an add gives the same bits.
template <class Format>
class RowSum {
 public:
  using Element = typename Format::Element;

  RowSum(const SumTable& table, size_t index)
      : table_(table),
        row_(table.rows[index]),
        terms_(&table.terms[index * table.factors.size()]),
        ranks_(table.factors.size()) {}

  void Run() const {
    for (int64_t begin = 0; begin < row_.count; begin += kBlockElements) {
      const int64_t end = std::min(row_.count, begin + kBlockElements);
      V squares[kVectorsPerRound];
      for (V& square : squares) square = Splat(0);
      int64_t at = begin;
      for (; at + kPaddingElements <= end; at += kPaddingElements) Round<false>(at, squares);
      if (at < end) Round<true>(at, squares);
      if (table_.squares != nullptr) table_.squares->Add(Fold(squares));
    }
  }

 private:
  template <bool kTail>
  HWY_INLINE void Round(int64_t at, V* squares) const {
    V sums[kVectorsPerRound];
    for (V& sum : sums) sum = EmptySum();
    for (size_t rank = 0; rank < ranks_; ++rank) {
      if (terms_[rank] == nullptr) continue;
      const Element* term = static_cast<const Element*>(terms_[rank]) + at;
      const float factor = Unscale(table_.factors[rank], table_.loss_scale);
      if constexpr (kTail) {
        Accumulate(Padded<Format>(term, row_.count - at).elements, factor, sums);
      } else {
        Accumulate(term, factor, sums);
      }
    }
    for (int k = 0; k < kVectorsPerRound; ++k) {
      sums[k] = FinishSum(sums[k], table_.divisor);
      squares[k] = MulAdd(sums[k], sums[k], squares[k]);
    }
    if (row_.out != nullptr) Write<kTail>(sums, at);
  }

  static HWY_INLINE void Accumulate(const Element* term, float factor, V* sums) {
    for (int k = 0; k < kVectorsPerRound; ++k) {
      sums[k] = AddTerm(sums[k], Format::Load(term + k * kLanes), factor);
    }
  }

  template <bool kTail>
  HWY_INLINE void Write(const V* sums, int64_t at) const {
    if (table_.output != SumTable::kTensor) {
      float* out = static_cast<float*>(row_.out) + at;
      for (int k = 0; k < kVectorsPerRound; ++k) {
        if (table_.output == SumTable::kKept) {
          hn::Stream(sums[k], D(), out + k * kLanes);
        } else {
          hn::Store(sums[k], D(), out + k * kLanes);
        }
      }
    } else if constexpr (kTail) {
      Padded<Format> out(nullptr, 0);
      for (int k = 0; k < kVectorsPerRound; ++k) Format::Store(sums[k], out.elements + k * kLanes);
      out.CopyTo(static_cast<Element*>(row_.out) + at, row_.count - at);
    } else {
      Element* out = static_cast<Element*>(row_.out) + at;
      for (int k = 0; k < kVectorsPerRound; ++k) Format::Store(sums[k], out + k * kLanes);
    }
  }

  static HWY_INLINE float Fold(const V* squares) {
    float parts[kPaddingElements];
    for (int k = 0; k < kVectorsPerRound; ++k) Float32::Store(squares[k], parts + k * kLanes);
#pragma GCC unroll 5
    for (int half = kPaddingElements / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
    }
    return parts[0];
  }

  const SumTable& table_;
  const SumRow row_;
  const void* const* const terms_;
  const size_t ranks_;
};

inline void SumRows(const SumTable& table) {
  for (size_t i = 0; i < table.rows.size(); ++i) {
    if (table.rows[i].type == DType::kFloat32) RowSum<Float32>(table, i).Run();
    if (table.rows[i].type == DType::kBFloat16) RowSum<BFloat16>(table, i).Run();
    if (table.rows[i].type == DType::kFloat16) RowSum<Float16>(table, i).Run();
  }
  if (table.output == SumTable::kKept) hwy::FlushStream();
}
