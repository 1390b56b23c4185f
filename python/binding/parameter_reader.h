#pragma once

#include <unordered_map>
#include <vector>

#include "client/client.h"
#include "python/binding/errors.h"

namespace gradweld::python {

GroupOptions OptionsOf(const nb::dict& group);

// What a step needs of the groups, as they are at one moment.
struct GroupReading {
  StepRequest request;
  std::vector<nb::object> keep_alive;
  std::vector<std::pair<int, nb::object>> stand_ins;  // For weights that the kernels cannot reach.
};

// Finds the weights and gradients of the parameters whose state is on the workers, in the order of
// the job's Route. Python keeps them alive, where its garbage collector can see that. Whatever is
// unusual about a tensor is left to gradweld._tensors.
class ParameterReader {
 public:
  explicit ParameterReader(const ClientOptions& options)
      : device_(options.device), has_peers_(options.world_size > 1) {}

  // The state is laid out by `strides`, and so are the weights and gradients that a step is given.
  void Append(nb::handle parameter, bool complex, std::vector<int64_t> strides);
  size_t size() const { return slots_.size(); }

  // Returns false if `spec` no longer describes the groups' parameters, or if a weight has moved
  // in memory and the caller has not `checked` them since.
  bool Read(const nb::list& groups, const RouteSpec& spec, bool checked, GroupReading& reading);
  // -1 for one that it does not have.
  int IndexOf(nb::handle parameter) const;
  // In the groups that were last read.
  bool WasListed(int index) const { return index < std::ssize(group_of_) && group_of_[index] >= 0; }
  // A gradient as the kernels take it, and what keeps it alive. Null if there is none.
  std::pair<std::byte*, nb::object> ReadGradient(int index, const TensorSpec& spec) const;
  // Copies stand-ins back, and tells autograd, which cannot see writes through an address.
  void Publish(const std::vector<uint8_t>& written, const GroupReading& reading);

 private:
  struct Slot {
    nb::handle parameter;
    bool complex;
    std::vector<int64_t> strides;
    const std::byte* address = nullptr;  // In the last step,
    int64_t version = -1;                // and autograd's count of edits after it.
  };

  bool ReadWeight(int index, const TensorSpec& spec, bool checked, GroupReading& reading);
  bool WasEdited(Slot& slot) const;
  bool IsOrdinary(nb::handle tensor) const;
  bool IsTrained(nb::handle parameter) const;

  const DeviceId device_;
  const bool has_peers_;
  const nb::module_ torch_ = nb::module_::import_("torch");
  const nb::module_ helpers_ = nb::module_::import_("gradweld._tensors");
  const nb::object tensor_type_ = torch_.attr("Tensor");
  const nb::object parameter_type_ = torch_.attr("nn").attr("Parameter");
  const nb::object plain_ = helpers_.attr("plain");
  const nb::object plain_gradient_ = helpers_.attr("plain_gradient");
  const nb::object mark_changed_ = torch_.attr("autograd").attr("graph").attr("increment_version");
  const nb::object grad_ = nb::steal(PyUnicode_InternFromString("grad"));
  const nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  const nb::object version_ = nb::steal(PyUnicode_InternFromString("_version"));
  bool edited_ = false;  // Since the last step.
  std::vector<int32_t> group_of_;
  std::vector<Slot> slots_;
  std::unordered_map<PyObject*, int> index_;
};

}  // namespace gradweld::python
