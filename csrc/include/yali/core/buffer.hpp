// What a call takes as a buffer, and the one description that all of those are turned into.
#pragma once

#include <complex>
#include <cstring>
#include <limits>
#include <ranges>
#include <type_traits>
#include <vector>

#include "yali/core/error.hpp"
#include "yali/core/types.hpp"

struct __half;         // NOLINT(bugprone-reserved-identifier): CUDA's, declared without its headers
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)
struct __nv_fp8_e4m3;  // NOLINT(bugprone-reserved-identifier)
struct __nv_fp8_e5m2;  // NOLINT(bugprone-reserved-identifier)

namespace yali {

/// As the `send` argument: the input is in the `recv` buffer.
inline constexpr struct InPlace {
} in_place;

/// `count` elements that are `stride` elements apart.
template <class T>
class Strided {
 public:
  Strided(T* first, std::size_t count, std::ptrdiff_t stride) : first_(first), count_(count), stride_(stride) {}

  static constexpr int rank() { return 1; }
  [[nodiscard]] T* data() const { return first_; }
  [[nodiscard]] std::size_t extent(int /*dimension*/) const { return count_; }
  [[nodiscard]] std::ptrdiff_t stride(int /*dimension*/) const { return stride_; }

 private:
  T* first_;
  std::size_t count_;
  std::ptrdiff_t stride_;
};

namespace detail {

inline constexpr int kMaxDimensions = 8;

/// Elements with strides in bytes. They are taken in row-major order.
struct Grid {
  std::byte* data;
  int dimensions;
  std::size_t count;
  std::size_t extents[kMaxDimensions];
  std::ptrdiff_t strides[kMaxDimensions];

  [[nodiscard]] YALI_SHARED std::byte* element(std::size_t index) const {
    std::ptrdiff_t offset = 0;
    for (int dimension = dimensions - 1; dimension > 0; --dimension) {
      offset += static_cast<std::ptrdiff_t>(index % extents[dimension]) * strides[dimension];
      index /= extents[dimension];
    }
    return data + offset + static_cast<std::ptrdiff_t>(index) * strides[0];
  }

  [[nodiscard]] bool is_dense(std::size_t width) const {
    for (int dimension = dimensions - 1; dimension >= 0 && count != 0; width *= extents[dimension--]) {
      if (extents[dimension] > 1 && strides[dimension] != static_cast<std::ptrdiff_t>(width)) return false;
    }
    return true;
  }
};

struct Buffer {
  static constexpr std::size_t kUnknown = std::numeric_limits<std::size_t>::max();

  std::byte* data = nullptr;
  std::size_t count = kUnknown;  // a bare pointer does not say
  std::vector<Grid> grids = {};  // empty if the elements are contiguous
  bool in_place = false;
};

/// An element is `width` bytes, which hold one or more values of `type`.
struct Element {
  DataType type;
  std::size_t width;
  bool is_complex;
};

template <class T>
inline constexpr bool kIsComplex = false;
template <std::floating_point T>
inline constexpr bool kIsComplex<std::complex<T>> = sizeof(T) <= 8;

template <class T>
concept Reducible =
    (std::is_arithmetic_v<T> && sizeof(T) <= 8) || kIsComplex<T> || std::is_same_v<T, __half> ||
    std::is_same_v<T, __nv_bfloat16> || std::is_same_v<T, __nv_fp8_e4m3> || std::is_same_v<T, __nv_fp8_e5m2>;

template <class T>
constexpr DataType type_of() {
  if constexpr (kIsComplex<T>) {
    return type_of<typename T::value_type>();
  } else if constexpr (!Reducible<T>) {
    return DataType::kUInt8;
  } else if constexpr (!std::is_arithmetic_v<T>) {
    return std::is_same_v<T, __half>          ? DataType::kFloat16
           : std::is_same_v<T, __nv_bfloat16> ? DataType::kBFloat16
           : std::is_same_v<T, __nv_fp8_e4m3> ? DataType::kFloat8E4M3
                                              : DataType::kFloat8E5M2;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DataType::kFloat32 : DataType::kFloat64;
  } else if constexpr (std::is_same_v<T, bool>) {
    return DataType::kBool;
  } else {
    constexpr int kWidthSteps = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
    return static_cast<DataType>(static_cast<int>(DataType::kInt8) + 2 * kWidthSteps + (std::is_signed_v<T> ? 0 : 1));
  }
}

template <class V>
concept Absent = std::is_same_v<std::remove_cvref_t<V>, InPlace> || std::is_null_pointer_v<std::remove_cvref_t<V>>;

template <class V>
concept Pointer = std::is_pointer_v<std::decay_t<V>>;

template <class V>
concept HasData = requires(V& view) {
  *view.data();
};

/// Kokkos::View, std::mdspan and Strided.
template <class V>
concept HasStrides = requires(V& view) {
  view.extent(0);
  view.stride(0);
};

template <class V>
concept HasSize = HasData<V> && requires(V& view) {
  view.size();
};

/// A list of spans. A vector of std::array is not one: its elements are the arrays.
template <class V>
concept SpanList = std::ranges::range<V> && HasSize<std::ranges::range_value_t<V>> &&
    (std::ranges::view<std::ranges::range_value_t<V>> || !std::is_trivially_copyable_v<std::ranges::range_value_t<V>>);

template <class V>
concept PerRank = Pointer<std::ranges::range_value_t<V>> && HasSize<V>;

/// What the overloads with a count take, and what those without one take.
template <class V>
concept Counted = Pointer<V> || Absent<V> || PerRank<V>;
template <class V>
concept Sized = !std::is_pointer_v<std::remove_cvref_t<V>>;

/// A pointer to the first element, or to void for an argument that has none.
template <class V>
auto first_element(V& view) {
  if constexpr (Absent<V>) {
    return static_cast<void*>(nullptr);
  } else if constexpr (Pointer<V>) {
    return static_cast<std::decay_t<V>>(view);
  } else if constexpr (SpanList<V>) {
    return std::ranges::empty(view) ? nullptr : std::ranges::begin(view)->data();
  } else if constexpr (requires { view.data_handle(); }) {
    return view.data_handle();
  } else {
    static_assert(HasSize<V> || (HasData<V> && HasStrides<V>),
                  "yali: a buffer is a pointer, has data() and size(), has data(), extent(i) and stride(i), "
                  "or is a list of spans");
    return view.data();
  }
}

template <class V>
using ElementOf = std::remove_pointer_t<decltype(first_element(std::declval<V&>()))>;

template <class T>
std::byte* bytes_at(T* pointer) {
  return static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(pointer)));
}

template <class V>
Grid grid_of(V& view) {
  constexpr auto kWidth = static_cast<std::ptrdiff_t>(sizeof(ElementOf<V>));
  Grid grid{bytes_at(first_element(view)), 1, 1, {1}, {kWidth}};
  if constexpr (HasStrides<V>) {
    using Plain = std::remove_cv_t<V>;
    int dimensions = 0;
    if constexpr (requires { Plain::rank(); }) {
      dimensions = static_cast<int>(Plain::rank());
    } else {
      dimensions = static_cast<int>(Plain::rank);
    }
    if (dimensions > kMaxDimensions) throw InvalidArgument(join("a view has at most ", kMaxDimensions, " dimensions"));
    for (int dimension = 0; dimension < dimensions; ++dimension) {
      grid.dimensions = dimension + 1;
      grid.count *= grid.extents[dimension] = view.extent(dimension);
      grid.strides[dimension] = static_cast<std::ptrdiff_t>(view.stride(dimension)) * kWidth;
    }
  } else {
    grid.count = grid.extents[0] = view.size();
  }
  return grid;
}

template <class V>
Buffer buffer_of(V& view) {
  Buffer buffer{bytes_at(first_element(view))};
  if constexpr (Absent<V>) {
    buffer.in_place = std::is_same_v<std::remove_cv_t<V>, InPlace>;
  } else if constexpr (std::is_array_v<V>) {
    buffer.count = std::extent_v<V>;
  } else if constexpr (SpanList<V>) {
    buffer.count = 0;
    for (auto& span : view) {
      const Grid grid = grid_of(span);
      if (grid.count == 0) continue;
      if (grid.data == nullptr) throw InvalidArgument("a span in the list is null");
      buffer.count += buffer.grids.emplace_back(grid).count;
      buffer.data = buffer.grids.front().data;
    }
  } else if constexpr (!Pointer<V>) {
    const Grid grid = grid_of(view);
    buffer.count = grid.count;
    if (!grid.is_dense(sizeof(ElementOf<V>))) buffer.grids = {grid};
  }
  return buffer;
}

/// The two buffers of a call, which have one element type.
struct Operands {
  Buffer send;
  Buffer recv;
  Element element;
};

template <bool kReduces = false, class Send, class Recv>
Operands operands(Send& send, Recv& recv) {
  using Sent = std::remove_const_t<ElementOf<Send>>;
  using Received = std::remove_const_t<ElementOf<Recv>>;
  using T = std::conditional_t<Absent<Send>, Received, Sent>;
  static_assert(!std::is_same_v<std::remove_cv_t<Recv>, InPlace>, "yali: in_place stands for the send buffer");
  static_assert(!std::is_void_v<T>, "yali: the buffers need an element type; cast a void pointer to std::byte*");
  static_assert(Absent<Recv> || std::is_same_v<T, Received>,
                "yali: the send and recv buffers have different element types");
  static_assert(!std::is_const_v<ElementOf<Recv>>, "yali: the recv buffer is const");
  static_assert(!kReduces || Reducible<T>,
                "yali: only arithmetic types, std::complex, __half and __nv_bfloat16 can be reduced");
  static_assert(Reducible<T> || std::is_trivially_copyable_v<T>, "yali: the element type is not trivially copyable");
  return {buffer_of(send), buffer_of(recv), {type_of<T>(), sizeof(T), kIsComplex<T>}};
}

inline bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return std::max(first, second) < std::min(first + a_bytes, second + b_bytes);
}

}  // namespace detail
}  // namespace yali
