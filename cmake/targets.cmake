add_library(gradweld_options INTERFACE)
target_include_directories(gradweld_options INTERFACE ${PROJECT_SOURCE_DIR})
# A multiply and an add are fused only where the source says so, which keeps the bits repeatable.
target_compile_options(gradweld_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${GRADWELD_WERROR}>>:-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
if(GRADWELD_HAS_CUDA)
  target_compile_definitions(gradweld_options INTERFACE GRADWELD_CUDA)
endif()

# gradweld_library(NAME SOURCES file... [PUBLIC target...] [PRIVATE target...])
function(gradweld_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC gradweld_options ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
