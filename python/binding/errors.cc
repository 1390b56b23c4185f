#include "python/binding/errors.h"

namespace gradweld::python {
namespace {

const char* ClassFor(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
      return "InvalidArgumentError";
    case absl::StatusCode::kUnauthenticated:
      return "AuthenticationError";
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kAborted:
      return "UnavailableError";
    case absl::StatusCode::kResourceExhausted:
      return "OutOfMemoryError";
    case absl::StatusCode::kDeadlineExceeded:
      return "DeadlineError";
    default:
      return "Error";
  }
}

}  // namespace

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object type = nb::module_::import_("gradweld.errors").attr(ClassFor(status.code()));
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(status.message().data(), std::ssize(status.message()), "replace"));
  PyErr_SetObject(type.ptr(), message.ptr());
  throw nb::python_error();
}

}  // namespace gradweld::python
