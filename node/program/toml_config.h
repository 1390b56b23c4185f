#pragma once

#include <CLI/CLI.hpp>

namespace gradweld {

// Reads flags with a whole TOML parser. CLI11's own knows only a part of the language.
class TomlConfig final : public CLI::ConfigTOML {
 public:
  explicit TomlConfig(const CLI::App& app) : app_(app) {}

  // Throws CLI::ConfigError, with the line, for bad syntax and for keys that are not flags.
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override;

 private:
  const CLI::App& app_;
};

}  // namespace gradweld
