// One rank of a job in C++, on daemons: all_reduce ADDRESS RANK WORLD_SIZE.

#include <iostream>
#include <string>
#include <vector>

#include "node/session.h"

namespace gradweld {
namespace {

absl::Status Run(const std::string& address, int rank, int world_size) {
  SessionOptions options{.rank = rank, .world_size = world_size, .job = "cpp-example"};
  GW_ASSIGN(options.settings, TrainerSettings::FromEnvironment());
  options.settings.address = address;
  GW_ASSIGN(auto session, Session::Open(std::move(options)));

  std::vector<float> values(1000, static_cast<float>(rank));
  const Tensor tensor{.spec = {DType::kFloat32, {1000}}, .data = BytesOf(values.data()).data()};
  const Handle handle = session->client().Submit({.collective = Collective::kAllReduce,
                                                  .inputs = {tensor},
                                                  .reduction = Reduction::kAvg,
                                                  .name = "values"});
  GW_TRY(handle.Wait());
  std::cout << values[0] << '\n';
  Session::Close(std::move(session));
  return absl::OkStatus();
}

}  // namespace
}  // namespace gradweld

int main(int argc, char** argv) {
  const absl::Status outcome =
      argc == 4 ? gradweld::Run(argv[1], std::stoi(argv[2]), std::stoi(argv[3]))
                : absl::InvalidArgumentError("usage: all_reduce ADDRESS RANK WORLD_SIZE");
  if (!outcome.ok()) std::cerr << outcome.message() << '\n';
  return outcome.ok() ? 0 : 1;
}
