#include <sys/mman.h>

#include <bit>
#include <cmath>

#include "floor.h"

namespace {

constexpr int64_t kTile = 1024;

float Widen(float value) { return value; }
float Widen(uint16_t value) { return std::bit_cast<float>(uint32_t{value} << 16); }
void Put(float value, float& to) { to = value; }
void Put(float value, uint16_t& to) { to = std::bit_cast<uint32_t>(value) >> 16; }

template <class Body>
double SumOverTiles(int64_t elements, Body body) {
  double total = 0;
#pragma omp parallel for reduction(+ : total)
  for (int64_t tile = 0; tile < elements / kTile; ++tile) total += body(tile * kTile);
  return total;
}

// Each starts at another offset into a page, so that the streams do not share cache sets.
template <class T>
T* NewArray(int64_t elements) {
  static int64_t made = 0;
  const size_t bytes = elements * sizeof(T) + (1 << 20);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_HUGEPAGE);
  T* array = static_cast<T*>(memory) + ++made * 352;
  SumOverTiles(elements, [&](int64_t first) {
    for (int64_t i = first; i < first + kTile; ++i) Put(static_cast<float>(i % 61 + 1), array[i]);
    return 0;
  });
  return array;
}

template <class T>
class Floor {
 public:
  explicit Floor(const Job& job) : job_(job) {
    for (int rank = 0; rank < job.ranks; ++rank) {
      gradients_.push_back(NewArray<T>(job.elements));
      weights_.push_back(NewArray<T>(job.elements));
    }
  }

  void Step() {
    float factor = 1;
    if (job_.clips) {
      const double squares = SumOverTiles(job_.elements, [&](int64_t at) {
        return job_.ranks == 1 ? Squares(gradients_[0] + at) : Squares(Sum(at));
      });
      factor = static_cast<float>(1 / std::sqrt(squares));
    }
    SumOverTiles(job_.elements, [&](int64_t at) {
      if (job_.ranks == 1) Update(at, gradients_[0] + at, factor);
      if (job_.ranks > 1) Update(at, job_.clips ? sum_ + at : Sum(at), factor);
      return 0;
    });
  }

 private:
  const float* Sum(int64_t at) {
    float total[kTile] = {};
    for (const T* gradient : gradients_) {
      for (int64_t i = 0; i < kTile; ++i) total[i] += Widen(gradient[at + i]);
    }
    return std::copy_n(total, kTile, sum_ + at) - kTile;
  }

  template <class G>
  static float Squares(const G* gradient) {
    float lanes[64] = {};
    for (int64_t i = 0; i < kTile; i += 64) {
      for (int k = 0; k < 64; ++k) lanes[k] += Widen(gradient[i + k]) * Widen(gradient[i + k]);
    }
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int k = 0; k < 64; ++k) total += lanes[k];  // NOLINT(modernize-loop-convert)
    return total;
  }

  template <class G>
  void Update(int64_t at, const G* gradient, float factor) {
    T* weight = weights_[0] + at;
    float* first = first_ + at;
    float* second = second_ + at;
    float* master = master_ + at;
#pragma omp simd
    for (int64_t i = 0; i < kTile; ++i) {
      const float g = Widen(gradient[i]) * factor;
      first[i] += 0.1F * (g - first[i]);
      second[i] += 0.001F * (g * g - second[i]);
      const float old = sizeof(T) == 2 ? master[i] : Widen(weight[i]);
      const float next = old * 0.99999F - 1e-3F * first[i] / (std::sqrt(second[i]) + 1e-8F);
      if constexpr (sizeof(T) == 2) master[i] = next;
      Put(next, weight[i]);
    }
    for (int rank = 1; rank < job_.ranks; ++rank) std::copy_n(weight, kTile, weights_[rank] + at);
  }

  const Job job_;
  std::vector<T*> gradients_;
  std::vector<T*> weights_;
  float* first_ = NewArray<float>(job_.elements);
  float* second_ = NewArray<float>(job_.elements);
  float* master_ = NewArray<float>(job_.elements);
  float* sum_ = NewArray<float>(job_.elements);
};

template <class T>
void Measure(const Job& job) {
  Floor<T> floor(job);
  PrintMedian([&] { floor.Step(); });
}

}  // namespace

int main(int argc, char** argv) {
  const std::optional<Job> job = Job::Parse(argc, argv);
  if (!job) return 2;
  job->mixed ? Measure<uint16_t>(*job) : Measure<float>(*job);
}
