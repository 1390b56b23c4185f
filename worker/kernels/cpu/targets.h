#pragma once

// AVX-512, AVX2 and NEON, over plain scalar code, whichever others this Highway knows. Include this
// before any of Highway's headers.
#define HWY_BROKEN_EMU128 1
#define HWY_BASELINE_TARGETS HWY_SCALAR
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_SCALAR))
