// Uninitialised memory aligned to a cache line.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace fakelowp {

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t bytes) : data_(::operator new(bytes, kAlignment)), bytes_(bytes) {}

  template <class T>
  T* as() const {
    return static_cast<T*>(data_.get());
  }
  std::size_t bytes() const { return bytes_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<void, Free> data_;
  std::size_t bytes_ = 0;
};

// Borrows this thread's working memory, which is kept between calls to spare the page faults.
// Borrowing empties the slot, so a kernel that a signal handler starts meanwhile gets its own.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes) : buffer_(std::move(spare())) {
    if (!buffer_.as<void>() || buffer_.bytes() < bytes) buffer_ = Buffer(bytes);
  }
  ~Scratch() {
    if (buffer_.bytes() <= kLargestKept) spare() = std::move(buffer_);
  }

  template <class T>
  T* as() const {
    return buffer_.as<T>();
  }

 private:
  static constexpr std::size_t kLargestKept = 8 << 20;
  static Buffer& spare() {
    thread_local Buffer buffer;
    return buffer;
  }

  Buffer buffer_;
};

}  // namespace fakelowp
