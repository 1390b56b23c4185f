#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/dispatcher.h"
#include "client/membership.h"
#include "client/options.h"

namespace gradweld {

// A contiguous tensor on the client's device.
struct Tensor {
  TensorSpec spec;
  std::byte* data = nullptr;
};

struct CollectiveOptions {
  std::string name;  // Shown in errors. It must be the same on every rank.
  uint64_t cuda_stream = 0;
};

struct StepRequest {
  std::vector<GroupOptions> groups;
  // For each tensor of the Route. One that is no longer optimized has group -1 and no addresses.
  std::vector<int32_t> group_of;
  std::vector<std::byte*> weights;
  std::vector<std::byte*> gradients;  // Null where this rank has none.

  std::optional<double> max_grad_norm;
  LocalHandles local;
};

// One rank of a job. Operations run in the order of their submission, and every rank must submit
// the same collective ones. If the ranks disagree, all get InvalidArgument, nothing is written, and
// the job goes on. If a rank or a worker is lost, the job is over. Thread-safe.
class Client {
 public:
  // Reaches the coordinator and asks to join. The Streams must outlive the Client.
  static absl::StatusOr<std::unique_ptr<Client>> Create(ClientOptions options,
                                                        const Streams& streams);

  ~Client();

  // Waits for the other ranks and opens the Links. Call once, before any operation.
  absl::Status AwaitStart();

  // These work in place, and start at once.
  absl::StatusOr<Handle> AllReduce(const std::vector<Tensor>& tensors, bool average,
                                   const CollectiveOptions& options = {});
  absl::StatusOr<Handle> Broadcast(const std::vector<Tensor>& tensors, int root,
                                   const CollectiveOptions& options = {});

  // Has the workers allocate state for the job's parameters. A later call may add parameters at the
  // end; the others keep their state. Fails with ResourceExhausted if there is no room.
  absl::StatusOr<std::shared_ptr<const Route>> SealParameters(Rule rule, bool clips,
                                                              std::vector<TensorSpec> tensors);

  // These start when their Handle is waited for. Any rank may read without the others.
  absl::StatusOr<Handle> Step(std::shared_ptr<const Route> parameters, StepRequest request);
  Handle LoadState(std::shared_ptr<const Route> parameters, StateView state);
  Handle ReadState(std::shared_ptr<const Route> parameters, StateView state);
  Handle ReadReport(std::shared_ptr<const Route> parameters);

  // Leaves the job in good order, cancelling what is unfinished. Without this, destroying the
  // Client fails the job.
  void Leave();
  // Fails the job for every rank. Returns when all operations are done.
  void Abort(const std::string& reason);
  // Waits until every rank has left or the job has failed, or for `timeout`.
  absl::Status AwaitEnd(absl::Duration timeout = absl::InfiniteDuration()) {
    return membership_->AwaitEnd(timeout);
  }

  const ClientOptions& options() const { return options_; }
  // Whether it is the only rank and all of its lanes are in this process.
  bool solo() const { return solo_; }
  // Which transports it got, and why.
  const std::string& transports() const { return transports_; }

 private:
  struct CachedRoute {
    std::shared_ptr<const Route> route;
    uint64_t last_use = 0;
  };

  Client(ClientOptions options, const Streams& streams);

  absl::StatusOr<std::shared_ptr<const Route>> RouteFor(RouteSpec spec);
  absl::StatusOr<Handle> Collective(Proposal proposal, const std::vector<Tensor>& tensors,
                                    const CollectiveOptions& options);
  absl::Status FetchForPeers(Operation& step) const;
  void OnBreak(int lane, const absl::Status& cause);

  const ClientOptions options_;
  const Streams& streams_;
  std::vector<std::string> worker_names_;
  std::string transports_;
  std::atomic<bool> left_ = false;
  bool solo_ = false;

  absl::Mutex routes_mutex_;
  std::map<RouteSpec, CachedRoute> routes_ ABSL_GUARDED_BY(routes_mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(routes_mutex_) = 0;

  Dispatcher dispatcher_;
  std::unique_ptr<Membership> membership_;
};

}  // namespace gradweld
