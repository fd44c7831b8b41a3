// Copies a block of any layout into rows of whole vectors, rounding it on the way.
#pragma once

#include "kernels/vector/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {

// The target is cut into panels of `panel_columns`; the padding of a row's last vector is +0.
struct Panels {
  float* data;
  Index row_stride;
  Index panel_columns;
  Index panel_stride;
};

// A matrix of any element, from `offset` on. With `row_offsets` and `column_offsets`, an element
// lies at the sum of its two, and the strides do not count.
struct Source {
  const void* data;
  Element element;
  Index offset;
  Index row_stride;
  Index column_stride;
  const Index* row_offsets = nullptr;
  const Index* column_offsets = nullptr;

  Source(const void* data, Element element, Index offset, Index row_stride, Index column_stride)
      : data(data),
        element(element),
        offset(offset),
        row_stride(row_stride),
        column_stride(column_stride) {}
  Source(Matrix matrix)
      : Source(matrix.data, Element::float32, 0, matrix.row_stride, matrix.column_stride) {}

  Source at(Index row, Index column) const {
    Source part = *this;
    if (row_offsets) {
      part.row_offsets += row;
      part.column_offsets += column;
    } else {
      part.offset += row * row_stride + column * column_stride;
    }
    return part;
  }
};

void copy_rounded(const Source& from, Index rows, Index columns, const Narrower& narrow, Panels to);

inline void copy_rounded(const Source& from, Index rows, Index columns, const Narrower& narrow,
                         float* to, Index row_stride) {
  copy_rounded(from, rows, columns, narrow, {to, row_stride, round_up(columns, kLanes), 0});
}

}  // namespace fakelowp::FAKELOWP_ISA
