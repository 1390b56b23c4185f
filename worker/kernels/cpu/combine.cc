#include "worker/kernels/cpu/combine.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "common/core/route.h"
#include "worker/kernels/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/combine.cc"
#include <hwy/foreach_target.h>
// Highway's other headers must follow that one.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradweld::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/vectors-inl.h"
// This needs those.
#include "worker/kernels/cpu/combine-inl.h"

}  // namespace
}  // namespace gradweld::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradweld {
namespace {

HWY_EXPORT(CombineTiles);

}  // namespace

void Combine(const Arithmetic& arithmetic, std::span<const Operand> operands, std::byte* out,
             int64_t count) {
  HWY_DYNAMIC_DISPATCH(CombineTiles)(arithmetic, operands, out, count);
}

}  // namespace gradweld
#endif
