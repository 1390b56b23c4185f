#include "common/transport/message.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace gradweld {
namespace {

constexpr uint32_t kMarker = 0x6777'6d31;
constexpr uint32_t kMaxMessageBytes = 64 << 20;

// A short message fits in this first transfer. A longer one continues in a second.
struct Head {
  uint32_t marker = kMarker;
  uint32_t size = 0;
  std::array<char, 504> start{};

  size_t inline_size() const { return std::min<size_t>(size, start.size()); }
};

Bytes Remainder(const Head& head, const std::string& bytes) {
  return BytesOf(const_cast<char*>(bytes.data()), std::ssize(bytes)).subspan(head.inline_size());
}

}  // namespace

Task SendMessage(Link& link, const std::string& bytes) {
  Head head;
  head.size = static_cast<uint32_t>(bytes.size());
  std::memcpy(head.start.data(), bytes.data(), head.inline_size());
  if (head.size == head.inline_size()) co_return co_await Send(link, BytesOf(&head));
  const std::array<Bytes, 2> pieces{BytesOf(&head), Remainder(head, bytes)};
  if (!link.lends()) co_return co_await Send(link, pieces);
  GW_CO_TRY(co_await Send(link, pieces[0]));
  co_return co_await Send(link, pieces[1]);
}

Task ReceiveMessage(Link& link, std::string* bytes) {
  Head head;
  GW_CO_TRY(co_await Receive(link, BytesOf(&head)));
  if (head.marker != kMarker || head.size > kMaxMessageBytes) {
    co_return absl::DataLossError("it sent something other than a message");
  }
  bytes->assign(head.start.data(), head.inline_size());
  if (head.size == head.inline_size()) co_return absl::OkStatus();
  bytes->resize(head.size);
  co_return co_await Receive(link, Remainder(head, *bytes));
}

}  // namespace gradweld
