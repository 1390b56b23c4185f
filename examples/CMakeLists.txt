add_executable(all_reduce all_reduce.cc)
target_link_libraries(all_reduce PRIVATE gradweld_node)
