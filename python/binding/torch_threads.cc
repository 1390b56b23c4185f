#include "python/binding/torch_threads.h"

#include <dlfcn.h>

namespace gradweld::python {

// The runtime is looked up, not linked, since it must be the very one that torch has loaded. GNU's,
// LLVM's and Intel's all have these two functions.
void RunOnTorchThreads(absl::FunctionRef<void(int)> work) {
  using Parallel = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  static auto* const parallel = reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  static auto* const number =
      reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  if (parallel == nullptr || number == nullptr) return work(0);
  parallel([](void* argument) { (*static_cast<decltype(work)*>(argument))(number()); }, &work, 0,
           0);
}

}  // namespace gradweld::python
