find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/collectives.cc binding/errors.cc binding/module.cc binding/optimizer.cc
  binding/overlap.cc binding/own_protobuf.cc binding/parameter_reader.cc binding/session.cc binding/tensor_view.cc
  binding/torch_threads.cc binding/waiting.cc)
target_link_libraries(_native PRIVATE gradweld_node ${CMAKE_DL_LIBS})
# PyTorch brings its own Protobuf, with the same symbol names. Export only the entry point, and
# what binding/own_protobuf.cc defines.
target_link_options(_native PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/binding/exports.map)
install(TARGETS _native DESTINATION gradweld)
