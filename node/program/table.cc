#include "node/program/table.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/core/text.h"

namespace gradweld {

void PrintTable(const std::vector<Row>& rows, const char* if_empty) {
  std::cout << '\n';
  if (rows.size() == 1) {
    std::cout << if_empty << '\n';
    return;
  }
  std::vector<int> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&line, "%-*s  ", widths[i], row[i]);
    std::cout << Printable(std::string(absl::StripTrailingAsciiWhitespace(line))) << '\n';
  }
}

}  // namespace gradweld
