#include "common/rpc/conventions.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>

#include <mutex>

#include "common/telemetry/log.h"

namespace gradweld {

void InitializeRpc() {
  static std::once_flag once;
  std::call_once(once, [] {
    gpr_set_log_function([](gpr_log_func_args* entry) { Log(Severity::kDebug, entry->message); });
    grpc_init();
  });
}

}  // namespace gradweld
