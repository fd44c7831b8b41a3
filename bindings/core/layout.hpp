// Strided views of memory. Strides count elements and may be zero or negative.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fakelowp {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// How an array holds its values.
enum class Element { float32, half, bfloat, boolean };

constexpr Index bytes_of(Element element) {
  return element == Element::float32 ? 4 : element == Element::boolean ? 1 : 2;
}

struct Matrix {
  const float* data;
  Index row_stride;
  Index column_stride;

  Matrix at(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// A shape that two operands walk together, in row-major order.
struct Walk {
  static constexpr int kMaxRank = 64;  // NumPy's limit

  struct Axis {
    Index extent;
    Index a;
    Index b;
  };
  struct Offsets {
    Index a = 0;
    Index b = 0;
  };

  Axis axes[kMaxRank];
  int rank = 0;

  // Appends an inner axis, merged into the previous one where both operands allow it.
  void append(Axis axis) {
    if (axis.extent == 1) return;
    if (rank > 0) {
      Axis& outer = axes[rank - 1];
      if (outer.a == axis.a * axis.extent && outer.b == axis.b * axis.extent) {
        outer = {outer.extent * axis.extent, axis.a, axis.b};
        return;
      }
    }
    axes[rank++] = axis;
  }

  Index size() const {
    Index size = 1;
    for (int i = 0; i < rank; ++i) size *= axes[i].extent;
    return size;
  }

  Axis innermost() const { return rank ? axes[rank - 1] : Axis{1, 0, 0}; }

  Offsets offsets(Index position) const {
    Offsets at;
    for (int i = rank - 1; i >= 0 && position; --i) {
      const Index coordinate = position % axes[i].extent;
      position /= axes[i].extent;
      at.a += coordinate * axes[i].a;
      at.b += coordinate * axes[i].b;
    }
    return at;
  }

  // Calls visit(position, offsets, count) for each stretch of [begin, end) along the last axis.
  template <class Visit>
  void for_each_run(Index begin, Index end, Visit visit) const {
    const Index extent = innermost().extent;
    for (Index skipped = begin % extent; begin < end; skipped = 0) {
      const Index count = std::min(extent - skipped, end - begin);
      visit(begin, offsets(begin), count);
      begin += count;
    }
  }
};

// A contiguous array seen as [outer, length, inner], to be worked on along its middle axis.
struct Lines {
  Index outer;
  Index length;
  Index inner;
};

}  // namespace fakelowp
