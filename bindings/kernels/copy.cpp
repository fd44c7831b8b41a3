#include "kernels/copy.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kRowsAhead = 4;

template <class Narrow>
void copy_by_rows(Matrix from, Index rows, Index columns, Narrow narrow, Panels to) {
  for (Index row = 0; row < rows; ++row) {
    const float* const source = from.at(row, 0).data;
    const float* const upcoming = from.at(std::min(row + kRowsAhead, rows - 1), 0).data;
    float* target = to.data + row * to.row_stride;
    for (Index first = 0; first < columns; first += to.panel_columns, target += to.panel_stride) {
      const Index count = std::min(to.panel_columns, columns - first);
      Index i = 0;
      if (from.column_stride == 1) {
        for (; i + kLanes <= count; i += kLanes) {
          __builtin_prefetch(upcoming + first + i);
          store(target + i, narrow(load(source + first + i)));
        }
      }
      for (; i < count; i += kLanes) {
        const F32 x =
            load_strided(source + (first + i) * from.column_stride, from.column_stride, count - i);
        store(target + i, lane_numbers() < static_cast<int>(std::min<Index>(count - i, kLanes))
                              ? narrow(x)
                              : F32{});
      }
    }
  }
}

template <class Narrow>
FAKELOWP_INLINE void copy_square(Matrix from, Index rows, Index columns, Narrow narrow, float* to,
                                 Index row_stride) {
  F32 square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    square[i] = i < columns ? load_first(from.data + i * from.column_stride, rows) : F32{};
  }
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < rows) store(to + i * row_stride, narrow(square[i]));
  }
}

template <class Narrow>
void copy_by_columns(Matrix from, Index rows, Index columns, Narrow narrow, Panels to) {
  for (Index column = 0; column < columns; column += kLanes) {
    float* const target =
        to.data + column / to.panel_columns * to.panel_stride + column % to.panel_columns;
    for (Index row = 0; row < rows; row += kLanes) {
      const Matrix corner = from.at(row, column);
      float* const square = target + row * to.row_stride;
      if (row + kLanes <= rows && column + kLanes <= columns) {
        copy_square(corner, kLanes, kLanes, narrow, square, to.row_stride);
      } else {
        copy_square(corner, rows - row, columns - column, narrow, square, to.row_stride);
      }
    }
  }
}

}  // namespace

void copy_rounded(Matrix from, Index rows, Index columns, const Narrower& narrower, Panels to) {
  narrower.specialise([&](auto narrow) {
    if (from.row_stride == 1 && from.column_stride != 1) {
      copy_by_columns(from, rows, columns, narrow, to);
    } else {
      copy_by_rows(from, rows, columns, narrow, to);
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
