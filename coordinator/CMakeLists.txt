gradweld_library(gradweld_coordinator
  SOURCES fusion/fusion_groups.cc placement/placement.cc jobs/cluster.cc jobs/job.cc
          jobs/route_book.cc jobs/worker_pool.cc service/coordinator.cc
  PUBLIC gradweld_rpc gradweld_telemetry)
