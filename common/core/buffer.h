#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>

namespace gradweld {

// Borrowed bytes, in host or device memory.
using Bytes = std::span<std::byte>;

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

template <class T>
Bytes BytesOf(T* first, int64_t count = 1) {
  return {reinterpret_cast<std::byte*>(first), static_cast<size_t>(count) * sizeof(T)};
}

// Owned bytes, in the memory of whichever Device allocated them. Copies share the allocation.
class Buffer {
 public:
  Buffer() = default;
  template <class Free>
  Buffer(void* data, int64_t size, Free free)
      : data_(static_cast<std::byte*>(data), std::move(free)), size_(size) {}

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return size_; }

  // Some of it, which keeps all of it alive.
  Buffer Part(std::byte* first, int64_t size) const {
    return {first, size, [whole = data_](std::byte* /*first*/) {}};
  }
  bool Contains(const std::byte* address) const {
    return std::less_equal()(data(), address) && std::less()(address, data() + size_);
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  std::shared_ptr<std::byte> data_;
  int64_t size_ = 0;
};

}  // namespace gradweld
