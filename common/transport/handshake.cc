#include "common/transport/handshake.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <string_view>

#include "common/core/text.h"

namespace gradweld {
namespace {

// A Welcome with room for one descriptor beside it, which Asio has no way to pass.
struct Envelope {
  Envelope() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  Welcome welcome;
  iovec body{&welcome, sizeof welcome};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

// A lane takes its ranks' connections in step, so each stalls now and then. BBR takes that for a
// slower path, and costs a tenth of a link. Any other choice of the host's stands. Reno is the one
// algorithm that every process may ask for.
void AvoidBbr(int socket) {
  std::array<char, 17> name{};
  socklen_t size = name.size() - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  if (!std::string_view(name.data()).starts_with("bbr")) return;
  for (const std::string_view other : {"cubic", "reno"}) {
    if (setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, other.data(), other.size()) == 0) return;
  }
}

}  // namespace

absl::Status SendWelcome(int socket, const absl::Status& verdict, const Descriptor& memory) {
  Envelope envelope;
  envelope.welcome.code = verdict.raw_code();
  verdict.message().copy(envelope.welcome.refusal.data(), envelope.welcome.refusal.size() - 1);
  if (const int number = memory.get(); number >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof number);
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  } else {
    envelope.header.msg_controllen = 0;
  }
  return sendmsg(socket, &envelope.header, MSG_NOSIGNAL) == sizeof(Welcome) ? absl::OkStatus()
                                                                            : PeerClosed();
}

absl::StatusOr<Descriptor> ReceiveWelcome(int socket) {
  Envelope envelope;
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC);
  if (size <= 0) return PeerClosed();
  int number = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); rights != nullptr) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  }
  Descriptor memory(number);
  if (size != sizeof(Welcome)) return absl::UnavailableError("it is not a gradweld data port");
  envelope.welcome.refusal.back() = '\0';
  GW_TRY(absl::Status(static_cast<absl::StatusCode>(envelope.welcome.code),
                      Printable(envelope.welcome.refusal.data())));
  return memory;
}

void TuneForLink(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  AvoidBbr(socket);
  // Heartbeats cannot see a cut between a rank and a worker that both still reach the coordinator.
  // The limit also applies to a peer that takes no data, so it is well above a lease.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 2);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 20'000);
}

}  // namespace gradweld
