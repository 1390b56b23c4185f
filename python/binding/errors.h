#pragma once

#include <nanobind/nanobind.h>

#include "common/core/status.h"

namespace gradweld::python {

namespace nb = nanobind;

// Raises the gradweld.Error for a status that is not OK. Needs the GIL.
void Check(const absl::Status& status);

template <class T>
T Unwrap(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Calls `work` while other Python threads run.
template <class Work>
auto WithoutGil(Work work) {
  const nb::gil_scoped_release release;
  return work();
}

}  // namespace gradweld::python
