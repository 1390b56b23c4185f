#include "common/transport/dialer.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/write.hpp>

#include "common/transport/shared_memory_link.h"
#include "common/transport/tcp_link.h"

namespace gradweld {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

// Connects, says hello, and returns the socket once an answer waits in it.
template <class Endpoint>
absl::StatusOr<Descriptor> Greet(const Endpoint& endpoint, const Hello& hello) {
  asio::io_context io;
  typename Endpoint::protocol_type::socket socket(io);
  error_code outcome = asio::error::timed_out;
  socket.async_connect(endpoint, [&](error_code error) {
    if (!error) asio::write(socket, asio::buffer(&hello, sizeof hello), error);
    if (error) {
      outcome = error;
    } else {
      socket.async_wait(asio::socket_base::wait_read, [&](error_code result) { outcome = result; });
    }
  });
  io.run_for(kHandshakeTimeout);
  if (outcome == asio::error::connection_refused) return absl::NotFoundError(outcome.message());
  if (outcome) return absl::UnavailableError(outcome.message());
  return Descriptor(socket.release(outcome));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> Dial(Transport transport, const LinkEndpoint& endpoint,
                                           const Hello& hello, Stream& stream) {
  if (transport == Transport::kSharedMemory) {
    const std::string name = '\0' + endpoint.local_socket.substr(0, 100);
    GW_ASSIGN(Descriptor socket, Greet(asio::local::stream_protocol::endpoint(name), hello));
    GW_ASSIGN(const Descriptor memory, ReceiveWelcome(socket.get()));
    GW_ASSIGN(Segment segment, Segment::Map(memory, hello.sizes.ring));
    return MakeSharedMemoryLink(stream, std::move(socket), std::move(segment), 0,
                                hello.sizes.window);
  }
  GW_ASSIGN(const std::string host, NumericHost(endpoint.tcp.host));
  const asio::ip::tcp::endpoint remote(asio::ip::make_address(host), endpoint.tcp.port);
  GW_ASSIGN(Descriptor socket, Greet(remote, hello));
  GW_TRY(ReceiveWelcome(socket.get()).status());
  TuneForLink(socket.get());
  return MakeTcpLink(stream, std::move(socket), hello.sizes.window);
}

}  // namespace gradweld
