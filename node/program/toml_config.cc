#include "node/program/toml_config.h"

#include <toml++/toml.h>

#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

[[noreturn]] void Refuse(const toml::source_region& where, const std::string& why) {
  throw CLI::ConfigError(
      absl::StrCat("line ", where.begin.line, " of the config file: ", Printable(why)));
}

std::string TextOf(const toml::node& value) {
  std::ostringstream text;
  text << toml::toml_formatter(value);
  return value.value_exact<std::string>().value_or(text.str());
}

void Collect(const toml::table& table, const CLI::App& app, std::vector<CLI::ConfigItem>& items) {
  const bool top = app.get_parent() == nullptr;
  for (const auto& [key, value] : table) {
    const std::string name = absl::StrReplaceAll(std::string(key.str()), {{"_", "-"}});
    const auto commands =
        app.get_subcommands([&](const CLI::App* command) { return command->check_name(name); });
    if (value.is_table() && !commands.empty()) {
      Collect(*value.as_table(), *commands[0], items);
    } else if (!value.is_table() && app.get_option_no_throw("--" + name) != nullptr) {
      CLI::ConfigItem& item = items.emplace_back();
      if (!top) item.parents = {app.get_name()};
      item.name = name;
      if (!value.is_array()) {
        item.inputs = {TextOf(value)};
        continue;
      }
      for (const toml::node& each : *value.as_array()) item.inputs.push_back(TextOf(each));
    } else {
      Refuse(key.source(), absl::StrCat("'", name, "' is not a setting ",
                                        top ? "at the top level" : "of [" + app.get_name() + "]",
                                        ". log-level and token-file go at the top, and a command's "
                                        "flags in its own [section]."));
    }
  }
}

}  // namespace

std::vector<CLI::ConfigItem> TomlConfig::from_config(std::istream& input) const {
  std::vector<CLI::ConfigItem> items;
  try {
    Collect(toml::parse(input), app_, items);
  } catch (const toml::parse_error& error) {
    Refuse(error.source(), std::string(error.description()));
  }
  return items;
}

}  // namespace gradweld
