find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# gradweld_test(NAME SOURCES file... LINK target...)
function(gradweld_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LINK} GTest::gmock_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()

gradweld_test(common_test
  SOURCES common/access/token_test.cc common/collective/route_test.cc
          common/core/chunks_test.cc common/core/exact_sum_test.cc
          common/core/protocol_test.cc common/device/arena_test.cc common/device/host_test.cc common/device/stream_test.cc
          common/transport/link_test.cc
  LINK gradweld_collective gradweld_transport gradweld_access)
gradweld_test(coordinator_test
  SOURCES coordinator/cluster_test.cc coordinator/placement_test.cc
  LINK gradweld_coordinator)
gradweld_test(kernels_test SOURCES worker/kernels_test.cc LINK gradweld_kernels hwy::hwy)
gradweld_test(node_test
  SOURCES client/client_test.cc client/collectives_test.cc node/neighbours_test.cc
          worker/agreement_test.cc worker/assignments_test.cc worker/sequencer_test.cc
  LINK gradweld_node gradweld_coordinator gradweld_worker)
