set(stem ${CMAKE_CURRENT_BINARY_DIR}/gradweld/v1/gradweld)
add_custom_command(
  OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> gradweld/v1/gradweld.proto
  DEPENDS gradweld/v1/gradweld.proto)

add_library(gradweld_proto STATIC ${stem}.pb.cc ${stem}.grpc.pb.cc)
target_include_directories(gradweld_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gradweld_proto PUBLIC protobuf::libprotobuf PRIVATE gRPC::grpc++)
