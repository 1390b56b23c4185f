#pragma once

// The compact encoding of messages on Links. A message states its layout once, for both directions:
//
//   void Fields(auto& archive) { archive(first, second); }

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace gradweld {

static_assert(std::endian::native == std::endian::little, "Links carry little-endian bytes");

// Walks a message's fields. `Direction` copies raw bytes.
template <class Direction>
class Archive : public Direction {
 public:
  template <class... T>
  void operator()(T&... fields) {
    (Field(fields), ...);
  }

 private:
  template <class T>
  void Field(T& field) {
    if constexpr (requires { field.Fields(*this); }) {
      field.Fields(*this);
    } else if constexpr (std::is_same_v<T, bool>) {
      uint8_t byte = field ? 1 : 0;
      this->Copy(&byte, 1);
      if constexpr (Direction::kReads) field = byte != 0;
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      this->Copy(&field, sizeof field);
    } else {
      Sequence(field);
    }
  }

  template <class T>
  void Sequence(T& items) {
    auto count = static_cast<uint32_t>(items.size());
    Field(count);
    if constexpr (Direction::kReads) items.resize(this->Plausible(count));
    if constexpr (std::is_arithmetic_v<typename T::value_type>) {
      this->Copy(items.data(), items.size() * sizeof items[0]);
    } else {
      for (auto& item : items) Field(item);
    }
  }
};

struct Writing {
  static constexpr bool kReads = false;
  void Copy(const void* from, size_t size) {
    if (size > 0) bytes.append(static_cast<const char*>(from), size);
  }
  std::string bytes;
};

struct Reading {
  static constexpr bool kReads = true;
  // A count that the remaining bytes cannot back is not allocated for.
  size_t Plausible(size_t count) {
    ok = ok && count <= rest.size();
    return ok ? count : 0;
  }
  void Copy(void* to, size_t size) {
    if (Plausible(size) == 0) return;
    std::memcpy(to, rest.data(), size);
    rest.remove_prefix(size);
  }
  std::string_view rest;
  bool ok = true;
};

template <class Message>
std::string Encode(const Message& message) {
  Archive<Writing> archive;
  archive.bytes.reserve(256);
  archive(const_cast<Message&>(message));  // Writing changes nothing.
  return std::move(archive.bytes);
}

// Returns false if the bytes are not one whole message, or the message says that it is not Valid().
template <class Message>
bool Decode(std::string_view bytes, Message* message) {
  Archive<Reading> archive;
  archive.rest = bytes;
  archive(*message);
  if (!archive.ok || !archive.rest.empty()) return false;
  if constexpr (requires { message->Valid(); }) return message->Valid();
  return true;
}

}  // namespace gradweld
