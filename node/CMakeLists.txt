gradweld_library(gradweld_node
  SOURCES neighbours.cc session.cc trainer_settings.cc
  PUBLIC gradweld_client PRIVATE gradweld_coordinator gradweld_worker)

add_executable(gradweld gateway.cc program/daemon.cc program/main.cc program/status.cc
               program/streams.cc program/table.cc program/toml_config.cc program/up.cc)
target_link_libraries(gradweld PRIVATE gradweld_client gradweld_coordinator gradweld_worker
                      CLI11::CLI11
                      tomlplusplus::tomlplusplus)
target_compile_definitions(gradweld PRIVATE GRADWELD_VERSION="${PROJECT_VERSION}")
if(SKBUILD)
  install(TARGETS gradweld DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS gradweld)
endif()
