gradweld_library(gradweld_client
  SOURCES client.cc dispatcher.cc membership.cc port.cc wiring.cc
  PUBLIC gradweld_rpc PRIVATE gradweld_telemetry)
