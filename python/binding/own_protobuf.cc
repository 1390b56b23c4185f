// Protobuf 3.21 keeps two singletons in "unique" symbols, which the dynamic loader merges across a
// whole process, however privately a library was loaded. grpcio-tools holds a later Protobuf with
// the same names and other layouts, so the two would corrupt each other's memory. The system's
// libprotobuf finds these ordinary definitions of the pointers and their guards first.

#include <cstdint>

namespace gradweld::python {

#pragma GCC visibility push(default)
uint64_t shutdown_data asm("_ZZN6google8protobuf8internal12ShutdownData3getEvE4data");
uint64_t shutdown_guard asm("_ZGVZN6google8protobuf8internal12ShutdownData3getEvE4data");
uint64_t empty_tables asm(
    "_ZZN6google8protobuf20FileDescriptorTables16GetEmptyInstanceEvE22file_descriptor_tables");
uint64_t empty_tables_guard asm(
    "_ZGVZN6google8protobuf20FileDescriptorTables16GetEmptyInstanceEvE22file_descriptor_tables");
#pragma GCC visibility pop

}  // namespace gradweld::python
