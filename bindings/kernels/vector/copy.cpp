#include "kernels/vector/copy.hpp"

#include "kernels/products/windows.hpp"
#include "kernels/vector/elements.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kRowsAhead = 4;

template <Element kElement>
const Stored<kElement>* start_of(const Source& from) {
  return static_cast<const Stored<kElement>*>(from.data) + from.offset;
}

template <Element kElement, class Narrow>
void copy_by_rows(const Source from, Index rows, Index columns, Narrow narrow, Panels to) {
  const Index stride = from.column_stride;
  if (stride == 1 && columns % kLanes == 0 && columns <= to.panel_columns) {
    const auto* source = start_of<kElement>(from);
    for (Index row = 0; row < rows; ++row, source += from.row_stride, to.data += to.row_stride) {
      const auto* const upcoming =
          source + (row + kRowsAhead < rows) * kRowsAhead * from.row_stride;
      Index i = 0;
      for (; i + 4 * kLanes <= columns; i += 4 * kLanes) {
        constexpr Index kPerCacheLine = 64 / sizeof *source;
        for (Index j = 0; j < 4 * kLanes; j += kPerCacheLine) __builtin_prefetch(upcoming + i + j);
#pragma GCC unroll 4
        for (Index j = i; j < i + 4 * kLanes; j += kLanes)
          store(to.data + j, narrow(load_whole<kElement>(source + j)));
      }
      for (; i < columns; i += kLanes) store(to.data + i, narrow(load_whole<kElement>(source + i)));
    }
    return;
  }
  for (Index row = 0; row < rows; ++row) {
    const auto* const source = start_of<kElement>(from.at(row, 0));
    const auto* const upcoming =
        start_of<kElement>(from.at(std::min(row + kRowsAhead, rows - 1), 0));
    float* target = to.data + row * to.row_stride;
    for (Index first = 0; first < columns; first += to.panel_columns, target += to.panel_stride) {
      const Index count = std::min(to.panel_columns, columns - first);
      Index i = 0;
      if (stride == 1) {
        for (; i + kLanes <= count; i += kLanes) {
          __builtin_prefetch(upcoming + first + i);
          store(target + i, narrow(load_whole<kElement>(source + first + i)));
        }
      }
      for (; i < count; i += kLanes) {
        const auto* const at = source + (first + i) * stride;
        store(target + i, narrow(load_elements<kElement>(at, stride, count - i)));
      }
    }
  }
}

template <Element kElement, class Narrow>
void copy_by_columns(const Source from, Index rows, Index columns, Narrow narrow, Panels to) {
  for (Index column = 0; column < columns; column += kLanes) {
    float* const target =
        to.data + column / to.panel_columns * to.panel_stride + column % to.panel_columns;
    for (Index row = 0; row < rows; row += kLanes) {
      const auto* const corner = start_of<kElement>(from.at(row, column));
      float* const rows_out = target + row * to.row_stride;
      F32 square[kLanes];
      if (row + kLanes <= rows && column + kLanes <= columns) {
        if constexpr (kElement == Element::float32) {
          load_transposed(corner, from.column_stride, square);
        } else {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            square[i] = load_whole<kElement>(corner + i * from.column_stride);
          }
          transpose(square);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(rows_out + i * to.row_stride, narrow(square[i]));
        continue;
      }
      for (int i = 0; i < kLanes; ++i) {
        const bool inside = column + i < columns;
        square[i] = inside ? load_elements<kElement>(corner + i * from.column_stride, 1, rows - row)
                           : F32{};
      }
      transpose(square);
      for (int i = 0; i < std::min<Index>(kLanes, rows - row); ++i) {
        store(rows_out + i * to.row_stride, narrow(square[i]));
      }
    }
  }
}

template <class Narrow>
void copy_gathered(const Source from, Index rows, Index columns, Narrow narrow, Panels to) {
  const float* const data = start_of<Element::float32>(from);
  for (Index column = 0; column < columns; column += kLanes) {
    float* const target =
        to.data + column / to.panel_columns * to.panel_stride + column % to.panel_columns;
    with_window_lanes(from.column_offsets + column, columns - column, [&](auto fetch) {
      for (Index row = 0; row < rows; ++row) {
        store(target + row * to.row_stride, narrow(fetch(data + from.row_offsets[row])));
      }
    });
  }
}

template <Element kElement, class Narrow>
void copy_strided(const Source& from, Index rows, Index columns, Narrow narrow, Panels to) {
  if (from.row_stride == 1 && from.column_stride != 1) {
    copy_by_columns<kElement>(from, rows, columns, narrow, to);
  } else {
    copy_by_rows<kElement>(from, rows, columns, narrow, to);
  }
}

}  // namespace

void copy_rounded(const Source& from, Index rows, Index columns, const Narrower& narrower,
                  Panels to) {
  if (from.element == Element::half && narrower.keeps_halves()) {
    return copy_strided<Element::half>(from, rows, columns, [](F32 x) { return x; }, to);
  }
  narrower.specialise([&](auto narrow) {
    if (from.row_offsets) return copy_gathered(from, rows, columns, narrow, to);
    if (from.element == Element::half)
      return copy_strided<Element::half>(from, rows, columns, narrow, to);
    if (from.element == Element::bfloat)
      return copy_strided<Element::bfloat>(from, rows, columns, narrow, to);
    copy_strided<Element::float32>(from, rows, columns, narrow, to);
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
