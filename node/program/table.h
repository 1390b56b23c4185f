#pragma once

#include <string>
#include <vector>

namespace gradweld {

using Row = std::vector<std::string>;

// After a blank line. The first row is the heading.
void PrintTable(const std::vector<Row>& rows, const char* if_empty);

}  // namespace gradweld
