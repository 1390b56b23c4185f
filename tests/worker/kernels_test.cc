// Every test runs on each instruction set that this processor has, and on a GPU if there is one.

#include "worker/kernels/kernels.h"

#include <hwy/targets.h>

#include <cstring>
#include <random>
#include <set>

#include "common/collective/collective.h"
#include "tests/support.h"
#include "tests/worker/reference.h"
#include "worker/kernels/cpu/combine.h"
#include "worker/kernels/cpu/cpu_kernels.h"

namespace gradweld {
namespace {

using Values = std::vector<double>;

constexpr int64_t kGpu = 0;
constexpr DType kTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr DType kWeightTypes[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16,
                                  DType::kFloat16};

// The gap between 1 and the next number, in the arithmetic for weights of this type.
double Epsilon(DType type) {
  return std::ldexp(1, -reference::FormatOf(PrecisionOf(type)).fraction_bits);
}

// A tensor's length, and its distance in elements from an aligned address.
struct Case {
  int64_t count;
  int64_t offset;
};

// Every tail length at every alignment up to a cache line, then lengths around a block's.
std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (int64_t offset = 0; offset < kPaddingElements; ++offset) {
    for (int64_t count = 1; count <= 2 * kPaddingElements + 1; ++count)
      cases.push_back({count, offset});
  }
  for (const int64_t offset : {0, 1, 4}) {
    for (const int64_t count : {1023, 1024, 4095, 4096, 4097, 9000})
      cases.push_back({count, offset});
  }
  return cases;
}

// One tensor for each case, in one allocation on the device, with guard values between them.
class Tensors {
 public:
  // Without `misaligned`, each is aligned and has padding that may be written, as state is.
  Tensors(Device& device, DType type, const std::vector<Case>& cases, bool misaligned)
      : device_(device), type_(type), cases_(cases), misaligned_(misaligned) {
    for (const Case& c : cases) {
      starts_.push_back(size_ + (misaligned ? c.offset : 0));
      size_ = RoundUp(starts_.back() + c.count, kPaddingElements) + kPaddingElements;
    }
    buffer_ = Must(device.Allocate(size_ * SizeOf(type)));
  }

  // Sets each element, rounded, from `next()`. Returns all of them in a row.
  template <class Next>
  Values Fill(Next next) {
    std::vector<uint64_t> bits(size_, reference::Encode(type_, kGuard));
    Values values;
    for (size_t t = 0; t < cases_.size(); ++t) {
      for (int64_t i = 0; i < cases_[t].count; ++i) {
        const double value = next();
        bits[starts_[t] + i] = std::isnan(value) ? ~uint64_t{0} : reference::Encode(type_, value);
        values.push_back(std::isnan(value) ? value
                                           : reference::Decode(type_, bits[starts_[t] + i]));
      }
    }
    std::vector<std::byte> bytes(buffer_.size());
    for (int64_t i = 0; i < size_; ++i)
      std::memcpy(&bytes[i * SizeOf(type_)], &bits[i], SizeOf(type_));
    Must(device_.CopyNow(buffer_.data(), bytes.data(), buffer_.size()));
    return values;
  }

  // Also checks that nothing was written outside the tensors.
  Values Read() const {
    std::vector<std::byte> bytes(buffer_.size());
    Must(device_.CopyNow(bytes.data(), buffer_.data(), buffer_.size()));
    const auto at = [&](int64_t i) {
      uint64_t bits = 0;
      std::memcpy(&bits, &bytes[i * SizeOf(type_)], SizeOf(type_));
      return reference::Decode(type_, bits);
    };
    Values values;
    int64_t overwritten = 0;
    for (size_t t = 0; t < cases_.size(); ++t) {
      const int64_t end = starts_[t] + cases_[t].count;
      for (int64_t i = starts_[t]; i < end; ++i) values.push_back(at(i));
      const int64_t next = t + 1 < cases_.size() ? starts_[t + 1] : size_;
      for (int64_t i = misaligned_ ? end : RoundUp(end, kPaddingElements); i < next; ++i) {
        overwritten += at(i) == kGuard ? 0 : 1;
      }
    }
    EXPECT_EQ(overwritten, 0);
    return values;
  }

  void* operator[](size_t t) const { return buffer_.data() + starts_[t] * SizeOf(type_); }

 private:
  static constexpr double kGuard = 96;

  Device& device_;
  DType type_;
  const std::vector<Case>& cases_;
  bool misaligned_;
  std::vector<int64_t> starts_;
  int64_t size_ = 0;
  Buffer buffer_;
};

testing::AssertionResult AllNear(const Values& actual, const Values& expected, double tolerance) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    if (!(std::abs(actual[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i])))) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

class KernelsTest : public testing::TestWithParam<int64_t> {
 protected:
  KernelsTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~KernelsTest() override { hwy::SetSupportedTargetsForTest(0); }

  auto Uniform(double low, double high) {
    return [=, this] { return std::uniform_real_distribution<double>(low, high)(random_); };
  }

  template <class T>
  T* Upload(const T& value) {
    T* place = held_.emplace_back(Must(device_->Allocate(sizeof value))).template as<T>();
    Must(device_->CopyNow(place, &value, sizeof value));
    return place;
  }

  template <class T>
  T Download(const T* place) {
    T value;
    Must(device_->CopyNow(&value, place, sizeof value));
    return value;
  }

  void CheckSum(DType type, int ranks, SumTable::Output output);
  void CheckUpdate(Rule rule, const GroupOptions& options, DType type, bool summed, int step);

  const std::vector<Case> cases_ = Cases();
  std::mt19937 random_{7};
  const std::unique_ptr<Device> device_ =
      Must(Device::Open({.kind = GetParam() == kGpu ? DeviceId::kCuda : DeviceId::kCpu}));
  const std::unique_ptr<Kernels> kernels_ = Kernels::For(*device_);
  std::vector<Buffer> held_;
};

// Rank 1 has no term in every other row.
void KernelsTest::CheckSum(DType type, int ranks, SumTable::Output output) {
  Tensors out(*device_, PrecisionOf(type), cases_, false);
  Values expected = out.Fill([] { return 0; });
  SumTable table{.loss_scale = Upload(4.0F),
                 .divisor = static_cast<float>(ranks),
                 .output = output,
                 .squares = Upload(ExactSum{})};
  table.terms.resize(cases_.size() * ranks);
  std::vector<Tensors> terms;
  for (int rank = 0; rank < ranks; ++rank) {
    const Values values = terms.emplace_back(*device_, type, cases_, true).Fill(Uniform(-4, 4));
    table.factors.push_back(static_cast<float>(1 << rank % 2));
    for (size_t t = 0, i = 0; t < cases_.size(); i += cases_[t++].count) {
      if (rank == 1 && t % 2 == 0) continue;
      table.terms[t * ranks + rank] = terms[rank][t];
      for (size_t k = i; k < i + cases_[t].count; ++k) {
        expected[k] += values[k] * table.factors[rank] / 4 / ranks;
      }
    }
  }
  for (size_t t = 0; t < cases_.size(); ++t) table.rows.push_back({out[t], cases_[t].count, type});
  Must(kernels_->Sum(table));

  // In float64 the reference rounds as much as the kernel does.
  const double tolerance = Epsilon(type) * (type == DType::kFloat64 ? 4 : 1);
  EXPECT_TRUE(AllNear(out.Read(), expected, tolerance));
  ExactSum exact{};
  for (const double value : expected) exact.Add(value * value);
  const double squares = exact.Value();
  const double with_output = Download(table.squares).Value();
  EXPECT_NEAR(with_output, squares, tolerance * squares);

  for (SumRow& row : table.rows) row.out = nullptr;
  table.squares = Upload(ExactSum{});
  Must(kernels_->Sum(table));
  EXPECT_EQ(Download(table.squares).Value(), with_output);
}

TEST_P(KernelsTest, SumMatchesFloat64AtEveryTailAndAlignment) {
  for (const DType type : kWeightTypes) {
    for (const int ranks : {1, 2, 3, 5}) {
      for (const auto output : {SumTable::kScratch, SumTable::kKept}) {
        SCOPED_TRACE(testing::Message()
                     << NameOf(type) << " ranks " << ranks << " output " << +output);
        CheckSum(type, ranks, output);
      }
    }
  }
}

// The gradient has a loss scale of 8 and is clipped to a quarter.
void KernelsTest::CheckUpdate(Rule rule, const GroupOptions& options, DType type, bool summed,
                              int step) {
  Tensors gradient(*device_, summed ? PrecisionOf(type) : type, cases_, !summed);
  Tensors weight(*device_, type, cases_, true);
  std::vector<Tensors> planes;
  std::vector<Values> state;
  for (int p = 0; p < kPlanes; ++p) {
    const double scale = step == 1 && p != kMasterPlane ? 0 : 1;
    state.push_back(planes.emplace_back(*device_, PrecisionOf(type), cases_, false)
                        .Fill(Uniform(p == 1 || p == 2 ? 0.1 * scale : -scale, scale)));
  }
  // Every third weight has been edited since the master copy was rounded to it.
  size_t next = 0;
  const Values weights = weight.Fill([&] {
    const size_t i = next++;
    return state[kMasterPlane][i] + (i % 3 == 0 ? 0.5 : 0);
  });
  const Values gradients =
      gradient.Fill([&] { return Uniform(16, 64)() * (random_() % 2 == 0 ? 1 : -1); });

  Ledger ledger{};
  ledger.squares.Add(64.0F * 64.0F);
  SliceHeader* header = Upload(SliceHeader{.steps = step - 1});
  Must(kernels_->Decide({.terms = {.rule = rule,
                                   .clips = true,
                                   .max_grad_norm = 16,
                                   .unscale = 0.5,
                                   .loss_scale_on_device = Upload(4.0F)},
                         .groups = {{}, options},
                         .rows = {{header, 1, type == DType::kFloat64}},
                         .ledger = Upload(ledger)}));
  std::vector<UpdateRow> rows;
  for (size_t t = 0; t < cases_.size(); ++t) {
    UpdateRow& row = rows.emplace_back(UpdateRow{header,
                                                 gradient[t],
                                                 weight[t],
                                                 {},
                                                 cases_[t].count,
                                                 {VariantOf(rule, options), type, summed}});
    for (int p = 0; p < kPlanes; ++p) row.planes[p] = planes[p][t];
  }
  Must(kernels_->Update(rows));

  const bool has_master = type != PrecisionOf(type);
  const double tolerance = Epsilon(type) * (type == DType::kFloat64 ? 16 : 4);
  const double clip = 16 / (64 + 1e-6);
  for (size_t i = 0; i < weights.size(); ++i) {
    double& master = state[kMasterPlane][i];
    const double start =
        has_master && reference::Round(type, master) == weights[i] ? master : weights[i];
    const reference::Element e = reference::Step(rule, options, step, gradients[i] / 8 * clip,
                                                 {start, {state[0][i], state[1][i], state[2][i]}});
    master = e.weight;
    for (int m = 0; m < kMaxMoments; ++m) state[m][i] = e.moments[m];
  }
  for (int m = 0; m < kMaxMoments; ++m)
    EXPECT_TRUE(AllNear(planes[m].Read(), state[m], tolerance)) << m;
  Values exact = has_master ? planes[kMasterPlane].Read() : weight.Read();
  EXPECT_TRUE(AllNear(exact, state[kMasterPlane], tolerance));
  for (double& value : exact) value = reference::Round(type, value);
  EXPECT_TRUE(AllNear(weight.Read(), exact, 0));
}

TEST_P(KernelsTest, EveryRuleMatchesFloat64AtEveryTailAndAlignment) {
  const std::vector<std::pair<Rule, GroupOptions>> rules = {
      {Rule::kAdam,
       {.lr = 0.1,
        .weight_decay = 0.2,
        .beta1 = 0.9,
        .beta2 = 0.999,
        .eps = 1e-8,
        .decoupled_weight_decay = true}},
      {Rule::kAdam,
       {.lr = 0.1,
        .weight_decay = 0.2,
        .beta1 = 0.3,
        .beta2 = 0.5,
        .eps = 1e-2,
        .amsgrad = true,
        .maximize = true}},
      {Rule::kSgd, {.lr = 0.1, .weight_decay = 0.2, .maximize = true}},
      {Rule::kSgd, {.lr = 0.1, .momentum = 0.9, .dampening = 0.3}},
      {Rule::kSgd, {.lr = 0.1, .weight_decay = 0.2, .momentum = 0.8, .nesterov = true}},
  };
  for (size_t r = 0; r < rules.size(); ++r) {
    for (const DType type : kWeightTypes) {
      for (const bool summed : {false, true}) {
        for (const int step : {1, 6}) {
          SCOPED_TRACE(testing::Message() << "rule " << r << " " << NameOf(type) << " summed "
                                          << summed << " step " << step);
          CheckUpdate(rules[r].first, rules[r].second, type, summed, step);
        }
      }
    }
  }
}

TEST_P(KernelsTest, ChecksumsEqualTheHostsAndNoticeAFlipOrASwap) {
  constexpr int64_t kSize = 70001;
  std::vector<std::byte> bytes(kSize);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
  const Buffer copy = Must(device_->Allocate(kSize));
  Must(device_->CopyNow(copy.data(), bytes.data(), kSize));
  std::vector<ChecksumRow> rows;
  uint64_t expected = 0;
  uint64_t* total = Upload(expected);
  for (int64_t i = 0; i < 200; ++i) {
    const int64_t size = i % 2 == 0 ? i : kSize - i;
    rows.push_back({copy.data() + i % 9, size - i % 9 * (i % 2), total});
    expected += HostChecksum(bytes.data() + i % 9, rows.back().size);
  }
  Must(device_->AddChecksums(rows));
  EXPECT_EQ(Download(total), expected);

  const uint64_t whole = HostChecksum(bytes.data(), kSize);
  for (const int64_t at : {int64_t{7}, int64_t{4099}, kSize - 1}) {
    std::vector<std::byte> changed = bytes;
    changed[at] ^= std::byte{0x80};
    EXPECT_NE(HostChecksum(changed.data(), kSize), whole) << at;
  }
  std::swap_ranges(bytes.begin(), bytes.begin() + 64, bytes.begin() + 64);
  EXPECT_NE(HostChecksum(bytes.data(), kSize), whole);
}

TEST(Checksum, TellsConstantAndNegatedTensorsApart) {
  for (const size_t count : {1, 2, 4, 8, 64, 1024, 1 << 17}) {
    std::set<uint64_t> seen;
    for (const float value : {0.0F, -0.0F, 1.0F, -1.0F, 0.5F, 2.0F, -2.0F, 0.1F, -0.1F}) {
      const std::vector<float> plane(count, value);
      const auto bytes = std::as_bytes(std::span(plane));
      EXPECT_TRUE(seen.insert(HostChecksum(bytes.data(), std::ssize(bytes))).second) << count;
    }
  }
}

class CombineTest : public KernelsTest {};

// The first two operands share a host.
TEST_P(CombineTest, ReductionsMatchFloat64AtEveryTailAndAlignment) {
  using Rule = std::pair<Reduction, std::function<double(double, double)>>;
  for (const DType type : kTypes) {
    for (const auto& [reduction, rule] :
         {Rule(Reduction::kSum, std::plus<>()), Rule(Reduction::kAvg, std::plus<>()),
          Rule(Reduction::kProduct, std::multiplies<>()), Rule(Reduction::kMin, std::ranges::min),
          Rule(Reduction::kMax, std::ranges::max)}) {
      std::vector<Tensors> terms;
      Values expected;
      for (int rank = 0; rank < 4; ++rank) {
        const Values values = terms.emplace_back(*device_, type, cases_, true).Fill(Uniform(1, 2));
        if (rank > 0) std::ranges::transform(expected, values, expected.begin(), rule);
        if (rank == 0) expected = values;
      }
      for (double& value : expected) value /= reduction == Reduction::kAvg ? 4 : 1;
      for (size_t t = 0; t < cases_.size(); ++t) {
        std::vector<Operand> operands(4);
        for (int rank = 0; rank < 4; ++rank) {
          operands[rank] = {static_cast<const std::byte*>(terms[rank][t]), false, rank != 1};
        }
        Combine({type, reduction, 1, 4}, operands, static_cast<std::byte*>(terms[2][t]),
                cases_[t].count);
      }
      const int precision = std::min(reference::FormatOf(type).fraction_bits, 21);
      EXPECT_TRUE(AllNear(terms[2].Read(), expected, std::ldexp(1, -precision)))
          << NameOf(type) << " " << NameOf(reduction);
    }
  }
}

// Each value of the type, and the points at and around halfway to the next.
TEST_P(CombineTest, NarrowingRoundsToNearestEvenThroughSubnormalsAndInfinity) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    const std::vector<Case> all = {{1 << 16, 0}};
    Tensors in(*device_, type, all, true);
    Tensors out(*device_, type, all, true);
    uint32_t bits = 0;
    const Values values = in.Fill([&] { return reference::Decode(type, bits++); });
    for (const float factor : {1.0F, 1.5F, 0.5F, 1.00390625F, 1.00048828125F, 0.999F}) {
      Values expected = out.Fill([] { return 0; });
      const Operand operand{static_cast<const std::byte*>(in[0])};
      Combine({.type = type, .scale = factor}, {&operand, 1}, static_cast<std::byte*>(out[0]),
              1 << 16);
      for (size_t i = 0; i < values.size(); ++i) {
        const float product = static_cast<float>(values[i]) * factor;
        expected[i] = std::isnan(product) ? product : reference::Round(type, product);
      }
      EXPECT_TRUE(AllNear(out.Read(), expected, 0)) << NameOf(type) << " times " << factor;
    }
  }
}

TEST_P(KernelsTest, ANormThatIsNotFiniteOrAFoundOverflowSkipsTheStepAndItsCount) {
  for (const float squares : {1.0F, INFINITY, NAN}) {
    Ledger start{};
    start.squares.Add(squares);
    Ledger* ledger = Upload(start);
    SliceHeader* header = Upload(SliceHeader{.steps = 3});
    uint64_t* skips = Upload(uint64_t{4});
    Must(kernels_->Decide({.terms = {.rule = Rule::kAdam,
                                     .clips = true,
                                     .max_grad_norm = 1,
                                     .found_inf_on_device = Upload(squares == 1 ? 1.0F : 0.0F)},
                           .groups = {{.lr = 1}},
                           .rows = {{header, 0}},
                           .ledger = ledger,
                           .skips = skips}));
    float* weight = Upload(2.0F);
    Must(kernels_->Update(
        {{header, Upload(1.0F), weight, {}, 1, {Variant::kSgd, DType::kFloat32, false}}}));
    EXPECT_EQ(Download(weight), 2);
    EXPECT_EQ(Download(header).steps, 3);
    EXPECT_EQ(Download(skips), 5);
    EXPECT_EQ(Download(ledger).report.skipped, 1);
    EXPECT_EQ(Download(ledger).squares.Value(), 0);
  }
}

std::vector<int64_t> Targets() {
  std::vector<int64_t> targets = CpuKernelTargets();
  if (Device::Open({.kind = DeviceId::kCuda}).ok()) targets.push_back(kGpu);
  return targets;
}

std::string TargetName(const testing::TestParamInfo<int64_t>& info) {
  return info.param == kGpu ? "CUDA" : hwy::TargetName(info.param);
}

INSTANTIATE_TEST_SUITE_P(Targets, KernelsTest, testing::ValuesIn(Targets()), TargetName);
INSTANTIATE_TEST_SUITE_P(Targets, CombineTest, testing::ValuesIn(CpuKernelTargets()), TargetName);

}  // namespace
}  // namespace gradweld
