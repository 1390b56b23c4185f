#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/transport/address.h"

namespace gradweld {

// One sample. A name that ends in "_total" is a counter; any other is a gauge.
struct Metric {
  struct Value {
    Value(auto number) : number(static_cast<double>(number)) {}  // NOLINT(*-explicit-*)
    double number;
  };

  std::string name;
  std::string help;
  Value value;
  std::map<std::string, std::string> labels;
};

// Serves /metrics for Prometheus, from a snapshot taken at each scrape.
class MetricsServer {
 public:
  using Snapshot = std::function<std::vector<Metric>()>;

  static absl::StatusOr<std::unique_ptr<MetricsServer>> Create(const Address& address,
                                                               Snapshot snapshot);
  virtual ~MetricsServer() = default;

  // With the port that was picked.
  virtual const Address& address() const = 0;
};

}  // namespace gradweld
