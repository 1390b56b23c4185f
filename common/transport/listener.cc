#include "common/transport/listener.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <thread>
#include <type_traits>

#include "common/access/token.h"
#include "common/transport/shared_memory_link.h"
#include "common/transport/tcp_link.h"

namespace gradweld {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Tcp = asio::ip::tcp;
using Unix = asio::local::stream_protocol;

// A connection that has not yet proved itself.
template <class Protocol>
class Visitor : public std::enable_shared_from_this<Visitor<Protocol>> {
 public:
  Visitor(typename Protocol::socket socket, LinkHost& host)
      : socket_(std::move(socket)), deadline_(socket_.get_executor()), host_(host) {}

  void Start() {
    const auto self = this->shared_from_this();
    deadline_.expires_after(kHandshakeTimeout);
    deadline_.async_wait([self](error_code error) { self->socket_.close(error); });
    asio::async_read(socket_, asio::buffer(&hello_, sizeof hello_),
                     [self](error_code error, size_t /*size*/) {
                       if (!error) self->Answer();
                       self->deadline_.cancel();
                     });
  }

 private:
  void Answer() {
    const absl::Status verdict =
        hello_.protocol == Hello::kProtocol && hello_.sizes.Valid()
            ? host_.Accept(hello_.request, [this](Stream& stream) { return Admit(stream); })
            : absl::InvalidArgumentError("it runs another version of gradweld");
    if (!verdict.ok() && socket_.is_open()) {
      SendWelcome(socket_.native_handle(), verdict, Descriptor()).IgnoreError();
    }
  }

  absl::StatusOr<std::unique_ptr<Link>> Admit(Stream& stream) {
    error_code ignored;
    if constexpr (std::is_same_v<Protocol, Unix>) {
      GW_ASSIGN(const Descriptor memory, Segment::Create(hello_.sizes.ring));
      GW_ASSIGN(Segment segment, Segment::Map(memory, hello_.sizes.ring));
      GW_TRY(SendWelcome(socket_.native_handle(), absl::OkStatus(), memory));
      return MakeSharedMemoryLink(stream, Descriptor(socket_.release(ignored)), std::move(segment),
                                  1, hello_.sizes.window);
    } else {
      TuneForLink(socket_.native_handle());
      GW_TRY(SendWelcome(socket_.native_handle(), absl::OkStatus(), Descriptor()));
      return MakeTcpLink(stream, Descriptor(socket_.release(ignored)), hello_.sizes.window);
    }
  }

  typename Protocol::socket socket_;
  asio::steady_timer deadline_;
  LinkHost& host_;
  Hello hello_;
};

class AsioListener final : public Listener {
 public:
  AsioListener(const Address& address, LinkHost& host)
      : host_(host),
        endpoint_{address, "gradweld-" + RandomHex(16)},
        tcp_(io_, {asio::ip::make_address(address.host), address.port}),
        unix_(io_, '\0' + endpoint_.local_socket) {
    endpoint_.tcp.port = tcp_.local_endpoint().port();
    AcceptNext(tcp_);
    AcceptNext(unix_);
    thread_ = std::thread([this] { io_.run(); });
  }

  ~AsioListener() override {
    io_.stop();
    thread_.join();
  }

  const LinkEndpoint& endpoint() const override { return endpoint_; }

 private:
  template <class Acceptor>
  void AcceptNext(Acceptor& acceptor) {
    using Protocol = typename Acceptor::protocol_type;
    acceptor.async_accept([this, &acceptor](error_code error, typename Protocol::socket socket) {
      if (error) {
        // Out of descriptors, most likely. Trying again at once would only spin.
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
      } else {
        std::make_shared<Visitor<Protocol>>(std::move(socket), host_)->Start();
      }
      AcceptNext(acceptor);
    });
  }

  LinkHost& host_;
  LinkEndpoint endpoint_;
  asio::io_context io_;
  Tcp::acceptor tcp_;
  Unix::acceptor unix_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Create(const Address& address, LinkHost& host) {
  GW_ASSIGN(const std::string numeric, NumericHost(address.host));
  try {
    return std::make_unique<AsioListener>(Address{numeric, address.port}, host);
  } catch (const boost::system::system_error& error) {
    return absl::FailedPreconditionError("cannot listen on " + address.ToString() + ": " +
                                         error.code().message());
  }
}

}  // namespace gradweld
