#include <nanobind/nanobind.h>

#include "python/binding/collectives.h"
#include "python/binding/optimizer.h"
#include "python/binding/session.h"

NB_MODULE(_native, module) {
  // An optimizer that a script still holds at exit is not a leak.
  nanobind::set_leak_warnings(false);
  gradweld::python::DefineSession(module);
  gradweld::python::DefineCollectives(module);
  gradweld::python::DefineOptimizer(module);
}
