// Combine for one Highway target. Included inside that target's namespace.
//
// Work goes tile by tile, and a tile's intermediate results stay in the first-level cache. So a few
// plain loops, which the compiler vectorizes, serve every type, reduction and number of operands.

inline constexpr int64_t kTileElements = 512;

using Byte = std::byte;

struct Loops {
  void (*apply)(Byte* out, const Byte* a, const Byte* b, int64_t count) = nullptr;
  // Each of these is null where there is nothing to do.
  void (*widen)(Byte* out, const Byte* in, int64_t count) = nullptr;
  void (*finish)(Byte* out, const Byte* in, int64_t count, const Arithmetic&) = nullptr;
  void (*narrow)(Byte* out, const Byte* in, int64_t count) = nullptr;
};

template <class T>
HWY_INLINE T Get(const Byte* array, int64_t i) {
  T value;
  std::memcpy(&value, array + i * sizeof value, sizeof value);
  return value;
}

template <class T>
HWY_INLINE void Put(Byte* array, int64_t i, T value) {
  std::memcpy(array + i * sizeof value, &value, sizeof value);
}

template <class T, Reduction kReduction>
void Apply(Byte* out, const Byte* a, const Byte* b, int64_t count) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    Put(out, i, Reduce<T, kReduction>(Get<T>(a, i), Get<T>(b, i)));
  }
}

// An average of integers is rounded towards zero.
template <class T>
void Finish(Byte* out, const Byte* in, int64_t count, const Arithmetic& arithmetic) {
  if (arithmetic.reduction == Reduction::kAvg) {
    const auto ranks = static_cast<T>(arithmetic.ranks);
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) Put<T>(out, i, Get<T>(in, i) / ranks);
  } else {
    const auto scale = static_cast<T>(arithmetic.scale);
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) Put<T>(out, i, Get<T>(in, i) * scale);
  }
}

template <class From, class To>
void Cast(Byte* out, const Byte* in, int64_t count) {
  for (int64_t i = 0; i < count; ++i) Put(out, i, static_cast<To>(Get<From>(in, i)));
}

template <class From, class To>
void Convert(Byte* out, const Byte* in, int64_t count) {
  using In = typename From::Element;
  using Out = typename To::Element;
  const auto convert = [&](int64_t at, int64_t elements) HWY_ATTR {
    In from[kLanes] = {};
    Out to[kLanes];
    std::memcpy(from, in + at * sizeof(In), elements * sizeof(In));
    To::Store(From::Load(from), to);
    std::memcpy(out + at * sizeof(Out), to, elements * sizeof(Out));
  };
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) convert(at, kLanes);
  if (at < count) convert(at, count - at);
}

inline Loops LoopsFor(const Arithmetic& arithmetic) {
  return DispatchTypes<BFloat16, Float16>(arithmetic, [&]<class Narrow, class Wide>() {
    Loops loops{.apply = DispatchReduction<Wide>(
                    arithmetic, []<Reduction kReduction>() { return &Apply<Wide, kReduction>; })};
    if (arithmetic.reduction == Reduction::kAvg || arithmetic.scale != 1)
      loops.finish = Finish<Wide>;
    if constexpr (std::is_class_v<Narrow>) {
      loops.widen = Convert<Narrow, Float32>;
      loops.narrow = Convert<Float32, Narrow>;
    } else if constexpr (!std::is_same_v<Narrow, Wide>) {
      loops.widen = Cast<Narrow, Wide>;
      loops.narrow = Cast<Wide, Narrow>;
    }
    return loops;
  });
}

inline void CombineTiles(const Arithmetic& arithmetic, std::span<const Operand> operands, Byte* out,
                         int64_t count) {
  Loops loops = LoopsFor(arithmetic);
  if (arithmetic.partial) loops.finish = nullptr, loops.narrow = nullptr;
  const int64_t narrow = SizeOf(arithmetic.type);
  const int64_t wide = SizeOf(arithmetic.wide());
  const int64_t out_width = arithmetic.partial ? wide : narrow;
  alignas(kCacheLine) Byte tiles[3][kTileElements * sizeof(double)];

  for (int64_t at = 0; at < count; at += kTileElements) {
    const int64_t elements = std::min(kTileElements, count - at);
    Byte* const result = out + at * out_width;
    // The last of the loops writes the result, by when every operand has been read.
    int64_t loops_left = std::ssize(operands) - 1 + (loops.finish ? 1 : 0) + (loops.narrow ? 1 : 0);
    const auto next = [&](Byte* tile) { return --loops_left == 0 ? result : tile; };
    const auto load = [&](const Operand& operand, Byte* tile) -> const Byte* {
      if (operand.wide || loops.widen == nullptr) return operand.data + at * wide;
      loops.widen(tile, operand.data + at * narrow, elements);
      return tile;
    };
    const auto apply = [&](Byte* tile, const Byte* a, const Byte* b) {
      Byte* const to = next(tile);
      loops.apply(to, a, b, elements);
      return to;
    };

    // Most operands were last in another core's cache, and a tile is too short for the processor's
    // own prefetcher to get going.
    const int64_t ahead = std::min(count, at + 2 * kTileElements) * narrow;
    for (int64_t line = (at + kTileElements) * narrow; line < ahead; line += kCacheLine) {
      for (const Operand& operand : operands) __builtin_prefetch(operand.data + line, 0, 2);
    }

    const Byte* total = nullptr;
    for (auto operand = operands.begin(); operand != operands.end();) {
      Byte* const tile = tiles[total == nullptr ? 0 : 1];
      const Byte* host = load(*operand, tile);
      for (++operand; operand != operands.end() && !operand->opens_host; ++operand) {
        host = apply(tile, host, load(*operand, tiles[2]));
      }
      total = total == nullptr ? host : apply(tiles[0], total, host);
    }
    if (loops.finish) {
      Byte* const to = next(tiles[0]);
      loops.finish(to, std::exchange(total, to), elements, arithmetic);
    }
    if (loops.narrow) {
      loops.narrow(result, total, elements);
    } else if (total != result) {
      std::memcpy(result, total, elements * out_width);
    }
  }
}
