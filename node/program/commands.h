#pragma once

// The commands of the gradweld program, with their flags as they were typed.

#include <cstdint>
#include <string>
#include <vector>

#include "common/core/status.h"

namespace gradweld {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7411";
inline constexpr const char* kAnyLoopbackPort = "127.0.0.1:0";

struct CommonFlags {
  std::string token_file;
  std::string log_level = "info";
};

struct ListenFlags {
  std::string listen;
  std::string metrics_listen = kAnyLoopbackPort;
  bool plaintext = false;
};

// 0 stands for all that the process may use.
struct ResourceFlags {
  std::string device = "cpu";
  int64_t memory = 0;
  int streams = 0;
  std::vector<int64_t> pool_sizes;
  std::string stream_policy = "least_load";
};

struct WorkerFlags {
  std::string coordinator = kDefaultAddress;
  ListenFlags listening{.listen = kAnyLoopbackPort};
  std::string advertise;
  uint16_t data_port = 0;
  ResourceFlags resources;
};

struct UpFlags {
  ListenFlags listening{.listen = kDefaultAddress};
  int workers = 1;
  ResourceFlags resources;
};

struct StatusFlags {
  std::string coordinator = kDefaultAddress;
  int wait_for_workers = 0;
  double wait_seconds = 60;
  bool json = false;
};

struct StreamsFlags {
  std::string coordinator = kDefaultAddress;
  uint64_t worker = 0;
  std::string pin;
  std::string unassign;
  std::string find;
  bool clear = false;
  bool rebalance = false;
  double tolerance = 0.1;
  bool json = false;
};

// The first three run until SIGINT, SIGTERM or SIGHUP.
absl::Status RunCoordinator(const CommonFlags& common, const ListenFlags& flags);
absl::Status RunWorker(const CommonFlags& common, const WorkerFlags& flags);
absl::Status RunUp(const CommonFlags& common, const UpFlags& flags);
absl::Status RunStatus(const CommonFlags& common, const StatusFlags& flags);
absl::Status RunStreams(const CommonFlags& common, const StreamsFlags& flags);

}  // namespace gradweld
