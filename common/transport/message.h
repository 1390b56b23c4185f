#pragma once

// Messages whose size the receiver does not know, over a Link.

#include <string>

#include "common/core/archive.h"
#include "common/transport/link.h"

namespace gradweld {

Task SendMessage(Link& link, const std::string& bytes);
Task ReceiveMessage(Link& link, std::string* bytes);

template <class Message>
Task ReceiveDecoded(Link& link, Message* message) {
  std::string bytes;
  GW_CO_TRY(co_await ReceiveMessage(link, &bytes));
  co_return Decode(bytes, message) ? absl::OkStatus()
                                   : absl::DataLossError("it sent a malformed message");
}

}  // namespace gradweld
