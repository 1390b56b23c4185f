#include "common/telemetry/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>

namespace gradweld {
namespace {

class SnapshotCollector final : public prometheus::Collectable {
 public:
  explicit SnapshotCollector(MetricsServer::Snapshot snapshot) : snapshot_(std::move(snapshot)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::vector<prometheus::MetricFamily> families;
    for (const Metric& metric : snapshot_()) {
      auto family = std::ranges::find(families, metric.name, &prometheus::MetricFamily::name);
      if (family == families.end()) {
        const auto type = metric.name.ends_with("_total") ? prometheus::MetricType::Counter
                                                          : prometheus::MetricType::Gauge;
        family = families.insert(family, {metric.name, metric.help, type, {}});
      }
      prometheus::ClientMetric& sample = family->metric.emplace_back();
      sample.counter.value = sample.gauge.value = metric.value.number;
      for (const auto& [name, value] : metric.labels) sample.label.push_back({name, value});
    }
    return families;
  }

 private:
  const MetricsServer::Snapshot snapshot_;
};

class Exposer final : public MetricsServer {
 public:
  Exposer(const Address& address, Snapshot snapshot)
      : address_(address),
        collector_(std::make_shared<SnapshotCollector>(std::move(snapshot))),
        exposer_(address.ToString()) {
    address_.port = static_cast<uint16_t>(exposer_.GetListeningPorts().at(0));
    exposer_.RegisterCollectable(collector_);
  }

  const Address& address() const override { return address_; }

 private:
  Address address_;
  const std::shared_ptr<SnapshotCollector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Create(const Address& address,
                                                                     Snapshot snapshot) {
  GW_TRY(Annotate("metrics", CheckCanListen(address)));
  GW_ASSIGN(const std::string host, NumericHost(address.host));
  try {
    return std::make_unique<Exposer>(Address{host, address.port}, std::move(snapshot));
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError("cannot serve metrics on " + address.ToString() + ": " +
                                         error.what());
  }
}

}  // namespace gradweld
