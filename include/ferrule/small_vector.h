// A vector that keeps its first few elements inline.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>

namespace ferrule {

/// Shapes and edge lists are short and are made for every op, so they must not touch the heap.
/// The interface is a subset of std::vector's. T must move without throwing.
template <typename T, std::size_t InlineCapacity>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  // User-provided, so that `SmallVector{}` does not clear the inline bytes.
  SmallVector() noexcept {}  // NOLINT(modernize-use-equals-default)
  explicit SmallVector(std::size_t count, const T& value = T()) { resize(count, value); }
  SmallVector(std::initializer_list<T> values) { append(values.begin(), values.end()); }
  template <std::forward_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    append(first, last);
  }
  SmallVector(const SmallVector& other) { append(other.begin(), other.end()); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { reset(); }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) {
      clear();
      append(other.begin(), other.end());
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  T* data() noexcept { return data_; }
  [[nodiscard]] const T* data() const noexcept { return data_; }
  T* begin() noexcept { return data_; }
  T* end() noexcept { return data_ + size_; }
  [[nodiscard]] const T* begin() const noexcept { return data_; }
  [[nodiscard]] const T* end() const noexcept { return data_ + size_; }
  T& operator[](std::size_t i) noexcept { return data_[i]; }
  const T& operator[](std::size_t i) const noexcept { return data_[i]; }
  T& front() noexcept { return data_[0]; }
  T& back() noexcept { return data_[size_ - 1]; }
  [[nodiscard]] const T& front() const noexcept { return data_[0]; }
  [[nodiscard]] const T& back() const noexcept { return data_[size_ - 1]; }

  void reserve(std::size_t capacity) {
    if (capacity > capacity_) grow(capacity);
  }
  /// By value, so that an element of this vector may be pushed onto it.
  void push_back(T value) {
    reserve(std::size_t{size_} + 1);
    std::construct_at(end(), std::move(value));
    ++size_;
  }
  T& emplace_back() requires(!std::is_trivially_default_constructible_v<T>) {
    reserve(std::size_t{size_} + 1);
    ::new (static_cast<void*>(end()))
        T;  // With parentheses, all of its bytes would be cleared first.
    return data_[size_++];
  }
  void pop_back() noexcept { std::destroy_at(data_ + --size_); }
  void clear() noexcept {
    std::destroy(begin(), end());
    size_ = 0;
  }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it may be an element that moves.
  void resize(std::size_t count, T value = T()) {
    while (size_ > count) pop_back();
    reserve(count);
    for (; size_ < count; ++size_) std::construct_at(end(), value);
  }
  /// The range must not lie in this vector.
  template <std::forward_iterator Iterator>
  void append(Iterator first, Iterator last) {
    reserve(size_ + static_cast<std::size_t>(std::distance(first, last)));
    for (; first != last; ++first, ++size_) std::construct_at(end(), *first);
  }
  T* insert(const T* position, T value) {
    const std::ptrdiff_t index = position - data_;
    push_back(std::move(value));
    std::rotate(begin() + index, end() - 1, end());
    return begin() + index;
  }
  T* erase(const T* position) {
    T* target = begin() + (position - data_);
    std::move(target + 1, end(), target);
    pop_back();
    return target;
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  T* inline_data() noexcept { return reinterpret_cast<T*>(inline_bytes_); }

  void grow(std::size_t at_least) {
    const std::size_t capacity = std::max(at_least, std::size_t{capacity_} * 2);
    const std::uint32_t size = size_;
    T* moved = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), moved);
    reset();
    data_ = moved;
    size_ = size;
    capacity_ = static_cast<std::uint32_t>(capacity);
  }

  void reset() noexcept {
    clear();
    if (data_ != inline_data()) std::allocator<T>().deallocate(data_, capacity_);
    data_ = inline_data();
    capacity_ = InlineCapacity;
  }

  /// This vector must be empty and inline.
  void take(SmallVector& other) noexcept {
    if (other.data_ == other.inline_data()) {
      for (T& element : other) std::construct_at(data_ + size_++, std::move(element));
      other.clear();
      return;
    }
    data_ = std::exchange(other.data_, other.inline_data());
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, InlineCapacity);
  }

  T* data_ = inline_data();
  std::uint32_t size_ = 0;
  std::uint32_t capacity_ = InlineCapacity;
  alignas(T) std::byte
      inline_bytes_[InlineCapacity * sizeof(T)];  // NOLINT(bugprone-sizeof-expression)
};

}  // namespace ferrule
