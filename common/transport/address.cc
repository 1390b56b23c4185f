#include "common/transport/address.h"

#include <ifaddrs.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/udp.hpp>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/core/text.h"

namespace gradweld {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

// IPv4 first.
absl::StatusOr<std::vector<asio::ip::address>> Resolve(const std::string& host) {
  asio::io_context io;
  error_code error;
  std::vector<asio::ip::address> addresses;
  const asio::ip::resolver_base::flags any_family{};
  for (const auto& entry : asio::ip::tcp::resolver(io).resolve(host, "0", any_family, error)) {
    addresses.push_back(entry.endpoint().address());
  }
  if (addresses.empty()) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve the host '", Printable(host), "': ", error.message()));
  }
  std::ranges::stable_partition(addresses, &asio::ip::address::is_v4);
  return addresses;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(text);
  const size_t colon = trimmed.rfind(':');
  absl::string_view host = trimmed.substr(0, colon);
  const bool bracketed = absl::ConsumePrefix(&host, "[") && absl::ConsumeSuffix(&host, "]");
  uint32_t port = 0;
  if (colon == absl::string_view::npos || host.empty() ||
      (!bracketed && absl::StrContains(host, ':')) ||
      !absl::SimpleAtoi(trimmed.substr(colon + 1), &port) || port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", Printable(text), "' is not an address. Write HOST:PORT, such as 127.0.0.1:7411."));
  }
  return Address{std::string(host), static_cast<uint16_t>(port)};
}

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::Status CheckCanListen(const Address& address) {
  GW_ASSIGN(const auto addresses, Resolve(address.host));
  asio::io_context io;
  try {
    const asio::ip::tcp::acceptor probe(io, {addresses.front(), address.port});
  } catch (const boost::system::system_error& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot listen on ", address.ToString(), ": ", error.code().message()));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> IsLoopback(const std::string& host) {
  GW_ASSIGN(const auto addresses, Resolve(host));
  return std::ranges::all_of(addresses, &asio::ip::address::is_loopback);
}

bool IsWildcard(const std::string& host) {
  error_code error;
  return asio::ip::make_address(host, error).is_unspecified() && !error;
}

absl::StatusOr<std::string> NumericHost(const std::string& host) {
  GW_ASSIGN(const auto addresses, Resolve(host));
  return addresses.front().to_string();
}

absl::StatusOr<std::string> LocalHostTowards(const std::string& peer) {
  GW_ASSIGN(const auto addresses, Resolve(peer));
  asio::io_context io;
  asio::ip::udp::socket socket(io);
  error_code error;
  socket.connect({addresses.front(), 1}, error);  // For UDP this only picks a route.
  if (error) {
    return absl::UnavailableError(
        absl::StrCat("no route to ", Printable(peer), ": ", error.message()));
  }
  return socket.local_endpoint(error).address().to_string();
}

absl::StatusOr<std::string> HostOfInterface(const std::string& name) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return absl::ErrnoToStatus(errno, "cannot list network interfaces");
  const absl::Cleanup free = [all] { freeifaddrs(all); };
  std::string others;
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    const in_addr address = reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
    if (name == entry->ifa_name) return asio::ip::address_v4(ntohl(address.s_addr)).to_string();
    absl::StrAppend(&others, " ", entry->ifa_name);
  }
  return absl::InvalidArgumentError(absl::StrCat("no network interface '", Printable(name),
                                                 "' has an IPv4 address. These do:", others));
}

}  // namespace gradweld
