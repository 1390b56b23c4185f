gradweld_library(gradweld_core
  SOURCES core/chunks.cc core/protocol.cc core/route.cc core/text.cc
  PUBLIC absl::status absl::statusor absl::strings absl::str_format)

gradweld_library(gradweld_collective
  SOURCES collective/collective.cc collective/collective_route.cc collective/route_cache.cc
  PUBLIC gradweld_core absl::flat_hash_map absl::synchronization absl::time)

gradweld_library(gradweld_access
  SOURCES access/token.cc
  PUBLIC gradweld_core PRIVATE OpenSSL::Crypto)

gradweld_library(gradweld_device
  SOURCES device/arena.cc device/checksum.cc device/device.cc device/host.cc device/stream.cc
          device/strided_copy.cc device/task.cc
  PUBLIC gradweld_core absl::synchronization absl::time Threads::Threads PRIVATE Boost::headers)
if(GRADWELD_HAS_CUDA)
  target_sources(gradweld_device PRIVATE device/checksum.cu device/copies.cu
                 device/cuda_device.cc device/strided_copy.cu)
  target_link_libraries(gradweld_device PUBLIC CUDA::cudart_static)
endif()

gradweld_library(gradweld_transport
  SOURCES transport/address.cc transport/berths.cc transport/dialer.cc transport/handshake.cc
          transport/in_process_link.cc transport/ipc.cc transport/link.cc transport/listener.cc transport/message.cc
          transport/segment.cc transport/shared_memory_link.cc transport/socket.cc
          transport/staged_link.cc transport/tcp_link.cc transport/tensor_link.cc
  PUBLIC gradweld_device PRIVATE gradweld_access Boost::headers)

gradweld_library(gradweld_telemetry
  SOURCES telemetry/log.cc telemetry/metrics.cc
  PUBLIC gradweld_transport PRIVATE prometheus-cpp::pull spdlog::spdlog)

gradweld_library(gradweld_rpc
  SOURCES rpc/connection.cc rpc/conventions.cc rpc/fusion_policy.cc rpc/messages.cc
          rpc/server.cc
  PUBLIC gradweld_proto gradweld_access gradweld_collective gradweld_transport
  PRIVATE gradweld_telemetry gRPC::grpc++ gRPC::grpc++_reflection)
