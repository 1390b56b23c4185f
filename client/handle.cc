#include "client/handle.h"

#include <algorithm>

#include "client/collectives/courier.h"
#include "client/operation.h"

namespace gradweld {

bool Handle::Poll() const {
  if (operation_->done()) return true;
  operation_->Polled();
  return false;
}

void Handle::Urge() const {
  if (!operation_->done()) operation_->Urge(/*helping=*/false);
}

bool Handle::WaitFor(absl::Duration timeout) const {
  if (operation_->done()) return true;
  const Stream::Clock::time_point start = Stream::Clock::now();
  operation_->Urge(/*helping=*/true);
  operation_->stream->Help([&] { return operation_->done(); },
                           absl::ToChronoNanoseconds(std::min(timeout, absl::Hours(1))));
  return operation_->done() ||
         operation_->WaitFor(timeout - absl::FromChrono(Stream::Clock::now() - start));
}

absl::Status Handle::Wait() const {
  WaitFor(absl::InfiniteDuration());
  return operation_->outcome();
}

int Handle::source() const { return As<CollectiveOperation>().source; }
const v1::FusionReply& Handle::fusion() const { return As<FusionCall>().reply; }

bool Handle::agreed() const { return As<Operation>().agreed; }
int Handle::lanes() const { return static_cast<int>(As<Operation>().streams.size()); }

void Handle::Lend(int thread) const {
  if (thread >= lanes()) return;
  As<Operation>().streams[thread]->HelpUntil([&] { return operation_->done(); });
}

const Verdict& Handle::verdict() const { return As<Operation>().verdict; }
const Arrivals& Handle::arrivals() const { return As<Operation>().arrivals.value(); }
const std::vector<int64_t>& Handle::steps() const { return As<Operation>().state.steps; }

}  // namespace gradweld
