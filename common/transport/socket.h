#pragma once

#include <memory>

#include "common/transport/link.h"

namespace gradweld {

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.Release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// A connected stream socket that never blocks, for the Tasks of one Stream.
class Socket {
 public:
  enum Direction : uint8_t { kRead, kWrite };

  Socket(Stream& stream, Descriptor connected);
  ~Socket();

  // Moves as much of `first`, then `rest`, as goes at once, and returns how much that was. The end
  // of the connection is an error.
  absl::StatusOr<size_t> Move(Direction direction, Bytes first, Pieces rest = {});

  void MoveTo(Stream& stream);

  // Wakes the Stream when Move would next get somewhere.
  void Watch(Direction direction);
  // Whether that wake-up is still to come.
  bool watching(Direction direction) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradweld
