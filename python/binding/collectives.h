#pragma once

#include <nanobind/nanobind.h>

namespace gradweld::python {

void DefineCollectives(nanobind::module_& module);

}  // namespace gradweld::python
