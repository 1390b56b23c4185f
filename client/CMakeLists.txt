gradweld_library(gradweld_client
  SOURCES client.cc collectives/bulk_port.cc collectives/courier.cc collectives/extent.cc
          collectives/gate.cc collectives/layout.cc collectives/stand_in.cc dispatcher.cc handle.cc
          membership.cc port.cc shipper.cc wiring.cc
  PUBLIC gradweld_rpc absl::btree PRIVATE gradweld_telemetry)
