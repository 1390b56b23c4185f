#pragma once

#include <nanobind/nanobind.h>

namespace gradweld::python {

void DefineOptimizer(nanobind::module_& module);

}  // namespace gradweld::python
