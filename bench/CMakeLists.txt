find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(cpu_floor floors/cpu_floor.cc)
target_compile_options(cpu_floor PRIVATE -O3 -march=native -fno-math-errno)
target_link_libraries(cpu_floor PRIVATE OpenMP::OpenMP_CXX)

if(GRADWELD_HAS_CUDA)
  add_executable(gpu_floor floors/gpu_floor.cu)
endif()
