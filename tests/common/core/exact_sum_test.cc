#include "common/core/exact_sum.h"

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "tests/support.h"

namespace gradweld {
namespace {

double SumOf(const std::vector<float>& values) {
  ExactSum sum{};
  for (const float value : values) sum.Add(value);
  return sum.Value();
}

TEST(ExactSum, HoldsEveryMagnitudeExactly) {
  for (int exponent = -149; exponent < 127; ++exponent) {
    const float value = std::ldexp(1.2345678F, exponent);
    EXPECT_EQ(SumOf({value, value, value}), 3.0 * value) << exponent;
  }
}

TEST(ExactSum, IgnoresOrderAndGrouping) {
  std::mt19937 random(1);
  std::vector<float> values(10000);
  for (float& value : values) value = std::lognormal_distribution<float>(0, 8)(random);
  const double whole = SumOf(values);
  std::ranges::shuffle(values, random);
  std::vector<ExactSum> parts(7, ExactSum{});
  for (const float value : values) parts[random() % parts.size()].Add(value);
  ExactSum total{};
  for (const ExactSum& part : parts) total.Add(part);
  EXPECT_EQ(total.Value(), whole);
}

TEST(ExactSum, KeepsInfinityAndNan) {
  EXPECT_EQ(SumOf({1, INFINITY}), std::numeric_limits<double>::infinity());
  EXPECT_TRUE(std::isnan(SumOf({INFINITY, -NAN, 1})));
}

}  // namespace
}  // namespace gradweld
