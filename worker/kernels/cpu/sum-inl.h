// Kernels::Sum for one Highway target. Included inside that target's namespace.

struct Term {
  const void* data;
  float factor;
};

// Sums one row. A block's squares go into kPaddingElements accumulators whatever the width of a
// vector, so every instruction set that fuses a multiply and an add gives the same bits.
// `Terms` is an array where their number is known, which keeps them in registers.
template <class Format, class Terms>
struct RowSum {
  using Element = typename Format::Element;
  using Exact = Precision<Format>;
  using Real = typename Exact::Element;
  using Vector = typename Exact::Vector;
  static constexpr int kVectorsPerRound = kPaddingElements / Exact::kWidth;

  HWY_INLINE void Run(ExactSum* total) const {
    for (int64_t begin = 0; begin < row.count; begin += kBlockElements) {
      const int64_t end = std::min(row.count, begin + kBlockElements);
      Vector squares[kVectorsPerRound];
      for (Vector& square : squares) square = Splat(Real{0});
      int64_t at = begin;
      for (; at + kPaddingElements <= end; at += kPaddingElements) Round<false>(at, squares);
      if (at < end) Round<true>(at, squares);
      if (total != nullptr) total->Add(Fold(squares));
    }
  }

  template <bool kTail>
  HWY_INLINE void Round(int64_t at, Vector* squares) const {
    Vector sums[kVectorsPerRound];
    for (Vector& sum : sums) sum = EmptySum<Real>();
    for (const Term& term : terms) {
      const Element* from = static_cast<const Element*>(term.data) + at;
      if constexpr (kTail) {
        Accumulate(Padded<Format>(from, row.count - at).elements, term.factor, sums);
      } else {
        PrefetchAhead<4096 / sizeof(Element)>(from);
        Accumulate(from, term.factor, sums);
      }
    }
    for (int k = 0; k < kVectorsPerRound; ++k) {
      sums[k] = FinishSum(sums[k], divisor);
      squares[k] = MulAdd(sums[k], sums[k], squares[k]);
    }
    if (row.out != nullptr) Write(sums, at);
  }

  static HWY_INLINE void Accumulate(const Element* term, Real factor, Vector* sums) {
    for (int k = 0; k < kVectorsPerRound; ++k) {
      sums[k] = AddTerm(sums[k], Format::Load(term + k * Exact::kWidth), factor);
    }
  }

  HWY_INLINE void Write(const Vector* sums, int64_t at) const {
    Real* out = static_cast<Real*>(row.out) + at;
    for (int k = 0; k < kVectorsPerRound; ++k) {
      if (output == SumTable::kKept) {
        hn::Stream(sums[k], typename Exact::Tag(), out + k * Exact::kWidth);
      } else {
        hn::Store(sums[k], typename Exact::Tag(), out + k * Exact::kWidth);
      }
    }
  }

  static HWY_INLINE Real Fold(const Vector* squares) {
    Real parts[kPaddingElements];
    for (int k = 0; k < kVectorsPerRound; ++k) Exact::Store(squares[k], parts + k * Exact::kWidth);
#pragma GCC unroll 5
    for (int half = kPaddingElements / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
    }
    return parts[0];
  }

  SumRow row;
  Terms terms;
  Real divisor;
  SumTable::Output output;
};

template <class Format, class Terms>
void SumWith(const SumTable& table, const SumRow& row, Terms terms) {
  RowSum<Format, Terms>{row, terms, table.divisor, table.output}.Run(table.squares);
}

template <class Format>
void SumRowOf(const SumTable& table, const SumRow& row, std::span<const Term> terms) {
  if (terms.size() == 1) return SumWith<Format>(table, row, std::array{terms[0]});
  if (terms.size() == 2) return SumWith<Format>(table, row, std::array{terms[0], terms[1]});
  SumWith<Format>(table, row, terms);
}

inline void SumRows(const SumTable& table) {
  std::vector<Term> terms;
  auto data = table.terms.begin();
  for (const SumRow& row : table.rows) {
    terms.clear();
    for (const float factor : table.factors) {
      if (const void* term = *data++) terms.push_back({term, Unscale(factor, table.loss_scale)});
    }
    if (row.type == DType::kFloat64) SumRowOf<Float64>(table, row, terms);
    if (row.type == DType::kFloat32) SumRowOf<Float32>(table, row, terms);
    if (row.type == DType::kBFloat16) SumRowOf<BFloat16>(table, row, terms);
    if (row.type == DType::kFloat16) SumRowOf<Float16>(table, row, terms);
  }
  if (table.output == SumTable::kKept) hwy::FlushStream();
}
