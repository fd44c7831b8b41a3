// NumPy arrays as the kernels see them. Shapes are checked here again, so that no mistake in the
// Python layer can reach memory.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "core/arithmetic.hpp"
#include "core/layout.hpp"
#include "python/gil.hpp"

namespace fakelowp {

namespace nb = nanobind;

template <class T>
using Strided = nb::ndarray<const T, nb::device::cpu>;
template <class T>
using Contiguous = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
template <class T>
using Output = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

using In = const Strided<float>&;
using Out = const Output<float>&;
using To = const Narrowing&;

inline auto array(const char* name) { return nb::arg(name).noconvert(); }

// `members` must be in the order of the declaration.
template <class Enum>
void bind_enum(nb::module_& m, const char* name, std::initializer_list<const char*> members) {
  nb::enum_<Enum> bound(m, name);
  int value = 0;
  for (const char* member : members) bound.value(member, static_cast<Enum>(value++));
}

void bind_orders(nb::module_& m);
void bind_dot(nb::module_& m);
void bind_plans(nb::module_& m);
void bind_embedding(nb::module_& m);

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Counts from the last axis, which is 1.
template <class Array>
Index extent_from_end(const Array& array, std::size_t axis) {
  return axis > array.ndim() ? 1 : static_cast<Index>(array.shape(array.ndim() - axis));
}

template <class Array>
Index broadcast_stride(const Array& array, std::size_t axis, Index extent) {
  if (extent_from_end(array, axis) == 1) return 0;
  require(extent_from_end(array, axis) == extent, "an operand does not broadcast to the output");
  return array.stride(array.ndim() - axis);
}

// Broadcasts a and b over all but the last `skipped` axes of out.
template <class Result, class Operand>
Walk walk_over(const Output<Result>& out, const Operand& a, const Operand& b,
               std::size_t skipped = 0) {
  require(a.ndim() <= out.ndim() && b.ndim() <= out.ndim() && out.ndim() <= Walk::kMaxRank,
          "an operand has more axes than the output");
  Walk walk;
  for (std::size_t axis = out.ndim(); axis > skipped; --axis) {
    const Index extent = extent_from_end(out, axis);
    walk.append({extent, broadcast_stride(a, axis, extent), broadcast_stride(b, axis, extent)});
  }
  return walk;
}

inline Matrix last_matrix(const Strided<float>& array) {
  require(array.ndim() >= 2, "a matrix needs two axes");
  return {array.data(), array.stride(array.ndim() - 2), array.stride(array.ndim() - 1)};
}

}  // namespace fakelowp
