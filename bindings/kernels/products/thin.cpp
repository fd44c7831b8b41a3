// Fused chains with a few rows, as in decoding: B is read once, where it lies.
#include "core/threads.hpp"
#include "kernels/products/packed.hpp"
#include "kernels/vector/copy.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr int kMostRows = 4;
constexpr Index kDepthAtOnce = 1 << 13;
constexpr Index kWidestStrip = 1 << 12;  // A row's sums stay in L1.

// A strip of columns, over a stretch of k.
struct Strip {
  const float* a;  // [rows][kDepthAtOnce]
  float* sums;     // [rows][kWidestStrip]
  Index rows;
  Index depth;
  Index columns;

  template <int kCount>
  FAKELOWP_INLINE void add(Index k, Index column, const F32 (&b)[kCount],
                           Index count = kCount) const {
    for (Index row = 0; row < rows; ++row) {
      float* const place = sums + row * kWidestStrip + column;
      F32 sum = load(place);
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) {
        if (i < count) sum = fma(splat(a[row * kDepthAtOnce + k + i]), b[i], sum);
      }
      store(place, sum);
    }
  }
};

template <int kCount, class Fetch>
FAKELOWP_INLINE void add_rows(const Strip strip, Index k, Fetch fetch) {
  for (Index column = 0; column < strip.columns; column += kLanes) {
    F32 b[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) b[i] = fetch(k + i, column);
    strip.add(k, column, b);
  }
}

// fetch(k, column) is a rounded vector of B.
template <class Fetch>
void along_rows(const Strip strip, Fetch fetch) {
  Index k = 0;
  for (; k + 8 <= strip.depth; k += 8) add_rows<8>(strip, k, fetch);
  for (; k < strip.depth; ++k) add_rows<1>(strip, k, fetch);
}

template <class Narrow>
void along_columns(const Strip strip, Matrix b, Narrow narrow) {
  const auto add_square = [&](Index k, Index column, Index depth,
                              Index columns) __attribute__((always_inline)) {
    F32 square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < columns
                      ? narrow(load_first(b.data + (column + i) * b.column_stride + k, depth))
                      : F32{};
    }
    transpose(square);
    strip.add(k, column, square, depth);
  };
  for (Index column = 0; column < strip.columns; column += kLanes) {
    Index k = 0;
    if (column + kLanes <= strip.columns) {
      for (; k + kLanes <= strip.depth; k += kLanes) add_square(k, column, kLanes, kLanes);
    }
    for (; k < strip.depth; k += kLanes)
      add_square(k, column, strip.depth - k, strip.columns - column);
  }
}

// Packed panels are read from end to end, with their sums in registers.
template <int kRows, int kPanels, class Fetch>
void through_panels(const Strip strip, Index column, Index start, Index panel_stride, Fetch fetch) {
  constexpr int kVectors = kPanels * kTileVectors;
  F32 sums[kRows][kVectors];
  for (int row = 0; row < kRows; ++row) {
    for (int j = 0; j < kVectors; ++j)
      sums[row][j] = load(strip.sums + row * kWidestStrip + column + j * kLanes);
  }
  for (Index k = 0; k < strip.depth; ++k, start += kPanelColumns) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      const F32 b = fetch(start + j / kTileVectors * panel_stride + j % kTileVectors * kLanes);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        sums[row][j] = fma(splat(strip.a[row * kDepthAtOnce + k]), b, sums[row][j]);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    for (int j = 0; j < kVectors; ++j)
      store(strip.sums + row * kWidestStrip + column + j * kLanes, sums[row][j]);
  }
}

template <int kRows = kMostRows>
void along_panels(const Strip strip, const Packed& packed, Index first_k, Index first_column) {
  if constexpr (kRows > 1) {
    if (strip.rows < kRows) return along_panels<kRows - 1>(strip, packed, first_k, first_column);
  }
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int kPanels = ceil_div(8, kRows * kTileVectors);
  const Index stride = packed.depth * kPanelColumns, end = round_up(strip.columns, kPanelColumns);
  const auto start = [&](Index column) {
    return (first_column + column) * packed.depth + first_k * kPanelColumns;
  };
  with_elements(packed, [&](auto fetch) {
    Index column = 0;
    for (; column + kPanels * kPanelColumns <= end; column += kPanels * kPanelColumns) {
      through_panels<kRows, kPanels>(strip, column, start(column), stride, fetch);
    }
    for (; column < end; column += kPanelColumns)
      through_panels<kRows, 1>(strip, column, start(column), stride, fetch);
  });
}

void run_strip(const DotCall& call, Index item, Index first_column, Index columns) {
  const Walk::Offsets offsets = call.batch.offsets(item);
  const Matrix a{call.a.data + offsets.a, call.a.row_stride, call.a.column_stride};
  const Matrix b{call.b.data + offsets.b, call.b.row_stride, call.b.column_stride};
  float* const out = call.out + item * call.rows * call.columns + first_column;
  const Scratch scratch(sizeof(float) * kMostRows * (kDepthAtOnce + kWidestStrip));
  float* const rounded_a = scratch.as<float>();
  Strip strip{rounded_a, rounded_a + kMostRows * kDepthAtOnce, call.rows, 0, columns};

  for (Index row = 0; row < call.rows; ++row) {
    float* const sums = strip.sums + row * kWidestStrip;
    std::fill_n(sums, round_up(columns, kPanelColumns), 0.0f);
    if (call.accumulate) std::copy_n(out + row * call.columns, columns, sums);
  }
  for (Index k = 0; k < call.depth; k += kDepthAtOnce) {
    check_interrupt();
    strip.depth = std::min(kDepthAtOnce, call.depth - k);
    copy_rounded(a.at(0, k), call.rows, strip.depth, Narrower(call.read_a), rounded_a,
                 kDepthAtOnce);
    if (call.packed) {
      along_panels(strip, *call.packed, k, first_column);
      continue;
    }
    Narrower(call.read_b).specialise([&, part = b.at(k, first_column)](auto narrow) {
      if (part.column_stride != 1) return along_columns(strip, part, narrow);
      along_rows(strip, [=](Index row, Index column) {
        return narrow(load_first(part.data + row * part.row_stride + column, columns - column));
      });
    });
  }
  const Narrower write(call.write);
  for (Index row = 0; row < call.rows; ++row) {
    for (Index i = 0; i < columns; i += kLanes) {
      store_first(out + row * call.columns + i, write(load(strip.sums + row * kWidestStrip + i)),
                  columns - i);
    }
  }
}

}  // namespace

bool is_thin(const DotCall& call) {
  const Chain* const chain = std::get_if<Chain>(&call.unit);
  const bool is_plain =
      !call.is_gathered && call.a_element == Element::float32 && call.b_element == Element::float32;
  return call.rows <= kMostRows && is_plain && chain && is_fused_in_float32(*chain) &&
         (call.packed || call.b.column_stride == 1 || call.b.row_stride == 1);
}

void thin_dot(const DotCall& call) {
  const Index items = call.batch.size(), depth = std::max<Index>(call.depth, 1);
  // Reading B takes the time, so far fewer products than usual are worth a thread.
  const Index worthwhile = ceil_div(kProductsPerTask / 8, depth);
  const Index share = std::max(ceil_div(call.columns, ceil_div(num_threads(), items)), worthwhile);
  const Index strips = ceil_div(call.columns, std::min(share, kWidestStrip));
  const Index width = round_up(ceil_div(call.columns, strips), kPanelColumns);
  parallel_ranges(items * strips, ceil_div(worthwhile, width), [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index column = task % strips * width;
      if (column < call.columns)
        run_strip(call, task / strips, column, std::min(width, call.columns - column));
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
