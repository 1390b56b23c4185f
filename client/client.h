#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/collectives/courier.h"
#include "client/dispatcher.h"
#include "client/membership.h"
#include "client/options.h"
#include "client/shipper.h"

namespace gradweld {

struct StepRequest {
  std::vector<GroupOptions> groups;
  // For each tensor of the Route. One that is no longer optimized has group -1 and no addresses.
  std::vector<int32_t> group_of;
  std::vector<std::byte*> weights;
  std::vector<std::byte*> gradients;  // Null where this rank has none.

  std::optional<double> max_grad_norm;
  LocalHandles local;
  // This rank has run out of data: it has no gradients, and the others' weights and settings count.
  bool idle = false;
  // The weights were changed since the last step, so the ranks compare all of them.
  bool edited = false;
  // The gradients are those that were shipped. They may carry a loss scale, but no found_inf.
  bool shipped = false;
  // For a norm that spans jobs of one rank each, in device memory. Measure writes one for each lane
  // that the Route involves, at the lane's index. Step then reads the total over all jobs.
  ExactSum* outside_squares = nullptr;
};

// One rank of a job. Every rank must submit the same operations: an optimizer's in one order, and
// collectives in one order for each name. If the ranks disagree, all get InvalidArgument, nothing
// is written, and the job goes on. If a rank or a worker is lost, the job is over. Thread-safe.
class Client {
 public:
  // Reaches the coordinator and asks to join. The Streams must outlive the Client.
  static absl::StatusOr<std::unique_ptr<Client>> Create(ClientOptions options,
                                                        const Streams& streams);

  ~Client();

  // Waits for the other ranks and opens the Links. Call once, before any operation. Gives up
  // when `cancelled`, which it asks now and then, returns true.
  absl::Status AwaitStart(const std::function<bool()>& cancelled = nullptr);

  // Starts a collective. It runs after earlier ones whose memory it shares, and an unnamed barrier
  // after all earlier unnamed ones. Whatever is wrong with it comes out of its Handle.
  Handle Submit(CollectiveRequest request) {
    return courier_.Submit(std::move(request), options_.timeout);
  }
  // Done when this rank's collectives so far are, other than sends and recvs.
  Handle Drain() { return courier_.Drain(); }
  // Changes, flushes or reads the fusion of the whole job, after this rank's submissions so far.
  Handle Fusion(const v1::FusionRequest& request) { return courier_.Call(request); }

  // The rest of the operations need ClientOptions::optimizes.

  // Has the workers allocate state for the job's parameters. A later call may add parameters at the
  // end; the others keep their state. Fails with ResourceExhausted if there is no room.
  // `ships` must be set, in every call, for the Shipper.
  absl::StatusOr<std::shared_ptr<const Route>> SealParameters(Rule rule, bool clips,
                                                              std::vector<TensorSpec> tensors,
                                                              bool ships = false);
  Shipper& shipper() { return shipper_; }

  // These start when their Handle is waited for. Any rank may read without the others.
  // A step that shows the ranks' weights to have differed may land, and then fails.
  absl::StatusOr<Handle> Step(std::shared_ptr<const Route> parameters, StepRequest request);
  // Sums the squares of the request's gradients, and changes nothing else.
  absl::StatusOr<Handle> Measure(std::shared_ptr<const Route> parameters, StepRequest request);
  // Succeeds if every rank's next operation is a meeting of this name. All get each other's notes.
  Handle Meet(std::string name, std::string note);
  Handle LoadState(std::shared_ptr<const Route> parameters, StateView state);
  Handle ReadSteps(std::shared_ptr<const Route> parameters);
  Handle ReadState(std::shared_ptr<const Route> parameters, StateView state);
  Handle ReadReport(std::shared_ptr<const Route> parameters);

  // Instead of a copy, if lends_state(). No operation may be under way.
  absl::StatusOr<std::vector<LentState>> BorrowState(const Route& parameters) const;

  // Leaves the job in good order, cancelling what is unfinished. Without this, destroying the
  // Client fails the job.
  void Leave();
  // Fails the job for every rank. Returns when all operations are done.
  void Abort(const std::string& reason);
  // Waits until every rank has left or the job has failed, or for `timeout`.
  absl::Status AwaitEnd(absl::Duration timeout = absl::InfiniteDuration()) {
    return membership_->AwaitEnd(timeout);
  }

  // How many steps are known to have been skipped. A GPU's may still be queued.
  uint64_t skips() const { return dispatcher_.progress().skips; }
  const ClientOptions& options() const { return options_; }
  // Whether it is the only rank and all of its lanes are in this process.
  bool solo() const { return solo_; }
  // Whether those lanes also work on its tensors where they are.
  bool in_place() const { return in_place_; }
  bool lends_state() const { return solo_ && options_.offload; }
  // Which transports it got, and why.
  const std::string& transports() const { return transports_; }

 private:
  Client(ClientOptions options, const Streams& streams);

  absl::Status Connect(const v1::Admission& admission);
  void Fail(const absl::Status& error);
  absl::StatusOr<Handle> Start(Action action, std::shared_ptr<const Route> parameters,
                               StepRequest request);
  absl::StatusOr<Handle> Dispatch(std::shared_ptr<Operation> operation);
  absl::Status FetchForPeers(Operation& step) const;
  void OnBreak(int lane, const absl::Status& cause);

  const ClientOptions options_;
  const Streams& streams_;
  std::vector<std::string> worker_names_;
  std::string transports_;
  std::atomic<bool> left_ = false;
  JobId job_ = 0;
  bool solo_ = false;
  bool in_place_ = false;
  std::shared_ptr<Device> device_;  // For marks and pinned memory.

  absl::Mutex seal_mutex_;
  TaskGroup unused_links_;
  Courier courier_;
  Shipper shipper_;
  Dispatcher dispatcher_;
  std::unique_ptr<Membership> membership_;
};

}  // namespace gradweld
