#include "common/core/exact_sum.h"

#include <algorithm>
#include <limits>
#include <numbers>
#include <random>
#include <vector>

#include "tests/support.h"

namespace gradweld {
namespace {

double SumOf(const std::vector<double>& values) {
  ExactSum sum{};
  for (const double value : values) sum.Add(value);
  return sum.Value();
}

TEST(ExactSum, HoldsEveryMagnitudeExactly) {
  for (int exponent = -1074; exponent < 1021; ++exponent) {
    const double value = std::ldexp(std::numbers::sqrt2, exponent);
    EXPECT_EQ(SumOf({value, value, value, value}), 4 * value) << exponent;
  }
}

TEST(ExactSum, IgnoresOrderAndGrouping) {
  std::mt19937 random(1);
  std::vector<double> values(10000);
  for (double& value : values) value = std::lognormal_distribution<double>(0, 8)(random);
  const double whole = SumOf(values);
  std::ranges::shuffle(values, random);
  std::vector<ExactSum> parts(7, ExactSum{});
  for (const double value : values) parts[random() % parts.size()].Add(value);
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
