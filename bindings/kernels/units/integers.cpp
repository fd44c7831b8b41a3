// Exact products of 8-bit integers. Operands are widened to 16 bits, and a 32-bit lane holds two
// neighbouring k, so that one instruction takes twice as many products as a float32 FMA does.
//
// One driver serves two kinds of operands: bytes, and floats that hold integers. It has its own
// blocking, because sums stay in int32 between blocks of k, which gemm.cpp's float32 cannot hold.
#include "kernels/units/integers.hpp"

#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/products/packed.hpp"
#include "kernels/vector/copy.hpp"
#include "kernels/vector/elements.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kWidest = 256, kTallest = 11 * kBlockRows;  // Of a task.
constexpr Index kPanelValues = kBlockDepth * kPanelColumns;
constexpr Index kPairsStrideA = kBlockDepth + 32;  // Not a power of two: rows would share L1 sets.
constexpr Index kSumsStride = kWidest + kLanes;

// In each lane: low half times low half, plus high half times high half.
FAKELOWP_INLINE U32 multiply_pairs(I32 a, I32 b) {
#if defined(__AVX512F__)
  return (U32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return (U32)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto low = [](I32 x) { return (U32)((I32)((U32)x << 16) >> 16); };
  return low(a) * low(b) + (U32)(a >> 16) * (U32)(b >> 16);
#endif
}

// Rows of A against a panel of B, which is [pair of k][kPanelColumns][2].
struct Tile {
  const std::int16_t* a;
  const std::int16_t* b;
  Index pairs;
  std::int32_t* sums;
  bool from_zero;
};

template <int kRows>
void advance_tile(const Tile& tile) {
  U32 sums[kRows][kTileVectors] = {};
  const std::int16_t* b = tile.b;
  for (const std::int16_t *a = tile.a, *end = a + 2 * tile.pairs; a != end; a += 2) {
    I32 right[kTileVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j, b += 2 * kLanes) right[j] = load<I32>(b);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const I32 left = splat<I32>(load<std::int32_t>(a + i * kPairsStrideA));
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j) {
        sums[i][j] += multiply_pairs(left, right[j]);
        keep_in_order(sums[i][j]);
      }
    }
  }
  std::int32_t* const out = tile.sums;
  const U32 kept = splat<U32>(tile.from_zero ? 0 : ~0u);
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) {
      std::int32_t* const to = out + i * kSumsStride + j * kLanes;
      store(to, sums[i][j] + (load<U32>(to) & kept));
    }
  }
}

void advance_rows(Tile tile, Index rows) {
  constexpr int kRows = 4;  // Unlike an FMA, a product needs a register of its own.
  for (; rows >= kRows; rows -= kRows) {
    advance_tile<kRows>(tile);
    tile.a += kRows * kPairsStrideA;
    tile.sums += kRows * kSumsStride;
  }
  if (rows == 3) advance_tile<3>(tile);
  if (rows == 2) advance_tile<2>(tile);
  if (rows == 1) advance_tile<1>(tile);
}

struct Span {
  Index first;
  Index count;
};

// The part of one matrix product that a task does.
struct Part {
  Index item;
  Span rows;
  Span columns;
};

// Operands have
//   read_rows(rows, ks, to)      which writes rows of A, padded with 0 to whole pairs,
//   read_panel(ks, columns, to)  which writes a panel of B,
//   write(rows, sums, is_first)  which takes sums, and
//   kKeepsSums                   which says if it takes them only once, after the last k.

class ByteOperands {
 public:
  static constexpr bool kKeepsSums = false;  // A block's sums cannot wrap around, and int64 won't.
  static constexpr Index kScratchFloats = 0;

  ByteOperands(const IntegerDotCall& call, const Part& part, float*) : call_(call), part_(part) {}

  void read_rows(Span rows, Span ks, std::int16_t* to) const {
    const Bytes a = call_.a;
    const std::uint8_t* from = a.data + call_.batch.offsets(part_.item).a +
                               rows.first * a.row_stride + ks.first * a.column_stride;
    for (Index i = 0; i < rows.count; ++i, from += a.row_stride, to += kPairsStrideA) {
      for (Index k = 0; k < ks.count; ++k) to[k] = widened(from[k * a.column_stride], a.is_signed);
      to[ks.count] = 0;
    }
  }

  void read_panel(Span ks, Span columns, std::int16_t* to) const {
    const Bytes b = call_.b;
    const std::uint8_t* const from = b.data + call_.batch.offsets(part_.item).b +
                                     ks.first * b.row_stride + columns.first * b.column_stride;
    Index k = 0;
    if (b.column_stride == 1 && columns.count == kPanelColumns) {
      const int sign = b.is_signed ? kSignBit : 0;
      for (; k + 2 <= ks.count; k += 2) {
        for (Index j = 0; j < kPanelColumns; j += kLanes) {
          const auto row = [&](Index i) {
            return (U32)((load_extended<std::uint8_t>(from + i * b.row_stride + j) ^ sign) - sign);
          };
          store(to + k * kPanelColumns + 2 * j, (row(k) & 0xFFFF) | row(k + 1) << 16);
        }
      }
    }
    std::fill(to + k * kPanelColumns, to + round_up(ks.count, 2) * kPanelColumns, 0);
    for (Index j = 0; j < columns.count; ++j) {
      for (Index i = k; i < ks.count; ++i) {
        to[(i & ~1) * kPanelColumns + 2 * j + (i & 1)] =
            widened(from[i * b.row_stride + j * b.column_stride], b.is_signed);
      }
    }
  }

  void write(Span rows, std::int32_t* sums, bool is_first) const {
    const Index stride = call_.columns, count = part_.columns.count;
    std::int64_t* out =
        call_.out + (part_.item * call_.rows + rows.first) * stride + part_.columns.first;
    for (Index i = 0; i < rows.count; ++i, out += stride, sums += kSumsStride) {
      if (is_first) {
        std::copy_n(sums, count, out);
      } else {
        for (Index j = 0; j < count; ++j) out[j] += sums[j];
      }
    }
  }

 private:
  static constexpr int kSignBit = 0x80;

  static FAKELOWP_INLINE std::int16_t widened(std::uint8_t x, bool is_signed) {
    const int sign = is_signed ? kSignBit : 0;
    return static_cast<std::int16_t>((x ^ sign) - sign);
  }

  const IntegerDotCall& call_;
  const Part part_;
};

// A value that is no small integer spoils its row's or its column's sums, which come out as NaN.
class FloatOperands {
 public:
  static constexpr bool kKeepsSums = true;
  static constexpr Index kScratchFloats = std::max(kBlockRows * kRowStrideA, kPanelValues);

  FloatOperands(const DotCall& call, const Part& part, float* scratch)
      : call_(call),
        part_(part),
        scratch_(scratch),
        a_(call.a.data, call.a_element, call.batch.offsets(part.item).a, call.a.row_stride,
           call.a.column_stride),
        b_(call.b.data, call.b_element, call.batch.offsets(part.item).b, call.b.row_stride,
           call.b.column_stride) {
    b_.row_offsets = call.b_row_offsets;
    b_.column_offsets = call.b_column_offsets;
  }

  void read_rows(Span rows, Span ks, std::int16_t* to) {
    copy_rounded(a_.at(rows.first, ks.first), rows.count, ks.count, Narrower(call_.read_a),
                 scratch_, kRowStrideA);
    for (Index i = 0; i < rows.count; ++i, to += kPairsStrideA) {
      const float* const from = scratch_ + i * kRowStrideA;
      I32 spoilt{};
      for (Index k = 0; k < ks.count; k += kLanes) {
        const F32 x = load(from + k);
        spoilt |= ~is_small_integer(x);
        store_low_halves(reinterpret_cast<std::uint16_t*>(to + k), (I32)low_half(x));
      }
      spoilt_rows_[rows.first - part_.rows.first + i] |= any(spoilt);
    }
  }

  void read_panel(Span ks, Span columns, std::int16_t* to) {
    I32* const spoilt = spoilt_columns_ + (columns.first - part_.columns.first) / kLanes;
    if (const Packed* const packed = call_.packed) {
      const Index start = columns.first * packed->depth + ks.first * kPanelColumns;
      return with_elements(*packed, [&](auto fetch) {
        const auto from = [=](Index i) { return fetch(start + i); };
        packed->integers ? pair_rows<false>(from, ks.count, to, spoilt)
                         : pair_rows<true>(from, ks.count, to, spoilt);
      });
    }
    if (columns.count < kPanelColumns) std::fill_n(scratch_, ks.count * kPanelColumns, 0.0f);
    copy_rounded(b_.at(ks.first, columns.first), ks.count, columns.count, Narrower(call_.read_b),
                 scratch_, kPanelColumns);
    pair_rows<true>([from = scratch_](Index i) { return load(from + i); }, ks.count, to, spoilt);
  }

  void write(Span rows, std::int32_t* sums, bool) const {
    const Index count = part_.columns.count;
    float* const out =
        call_.out + (part_.item * call_.rows + rows.first) * call_.columns + part_.columns.first;
    // What only an epilogue reads need not leave the cache.
    float* const results = call_.epilogue ? scratch_ : out;
    const Index stride = call_.epilogue ? kSumsStride : call_.columns;
    Narrower(call_.write).specialise([&](auto narrow) {
      for (Index i = 0; i < rows.count; ++i) {
        const I32 spoilt = splat<I32>(-spoilt_rows_[rows.first - part_.rows.first + i]);
        for (Index j = 0; j < count; j += kLanes) {
          F32 y = to_float(load<I32>(sums + i * kSumsStride + j));
          if (call_.accumulate) y += load_first(out + i * call_.columns + j, count - j);
          y = spoilt | spoilt_columns_[j / kLanes] ? splat(kNaN) : y;
          store_first(results + i * stride + j, narrow(y), count - j);
        }
      }
    });
    if (call_.epilogue) {
      call_.epilogue->run(call_.epilogue_data,
                          {part_.item, rows.first, rows.count, part_.columns.first, count},
                          {results, stride, 1});
    }
  }

 private:
  static FAKELOWP_INLINE U32 low_half(F32 x) { return (U32)(x + kIntegerShift) & 0xFFFF; }

  template <bool kChecks, class Fetch>
  static void pair_rows(Fetch fetch, Index depth, std::int16_t* to, I32* spoilt) {
    I32 found[kTileVectors] = {};
    const auto pair = [&](Index k, bool has_second) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j) {
        const Index at = k * kPanelColumns + j * kLanes;
        const F32 first = fetch(at), second = has_second ? fetch(at + kPanelColumns) : F32{};
        if constexpr (kChecks) found[j] |= ~(is_small_integer(first) & is_small_integer(second));
        store(to + at + j * kLanes, low_half(first) | (U32)(second + kIntegerShift) << 16);
      }
    };
    for (Index k = 0; k + 2 <= depth; k += 2) pair(k, true);
    if (depth % 2) pair(depth - 1, false);
    for (int j = 0; j < kTileVectors; ++j) spoilt[j] |= found[j];
  }

  const DotCall& call_;
  const Part part_;
  float* const scratch_;
  Source a_, b_;
  bool spoilt_rows_[kTallest] = {};
  I32 spoilt_columns_[kWidest / kLanes] = {};
};

template <class Operands, class Call>
void multiply_part(const Call& call, const Part& part) {
  constexpr Index kValuesOfA = kBlockRows * kPairsStrideA, kValuesOfB = kBlockDepth * kWidest;
  const bool keeps_sums = Operands::kKeepsSums && call.depth > kBlockDepth;
  const Index sums_count = (keeps_sums ? part.rows.count : kBlockRows) * kSumsStride;
  const Scratch scratch(2 * (kValuesOfA + kValuesOfB) +
                        4 * (Operands::kScratchFloats + sums_count));
  std::int16_t *const a = scratch.as<std::int16_t>(), *const b = a + kValuesOfA;
  float* const floats = reinterpret_cast<float*>(b + kValuesOfB);
  std::int32_t* const all_sums = reinterpret_cast<std::int32_t*>(floats + Operands::kScratchFloats);
  Operands operands(call, part, floats);
  // With one block of rows, a panel is used just once, and need not leave L1.
  const Index panel_stride = part.rows.count > kBlockRows ? kPanelValues : 0;

  for (Index k = 0; k == 0 || k < call.depth; k += kBlockDepth) {
    const Span ks{k, std::min(kBlockDepth, call.depth - k)};
    for (Index row = 0; row < part.rows.count; row += kBlockRows) {
      check_interrupt();
      const Span rows{part.rows.first + row, std::min(kBlockRows, part.rows.count - row)};
      std::int32_t* const sums = all_sums + (keeps_sums ? row * kSumsStride : 0);
      operands.read_rows(rows, ks, a);
      for (Index column = 0; column < part.columns.count; column += kPanelColumns) {
        std::int16_t* const panel = b + column / kPanelColumns * panel_stride;
        const Span columns{part.columns.first + column,
                           std::min(kPanelColumns, part.columns.count - column)};
        if (row == 0) operands.read_panel(ks, columns, panel);
        advance_rows({a, panel, ceil_div(ks.count, 2), sums + column, k == 0 || !keeps_sums},
                     rows.count);
      }
      if (!keeps_sums || k + kBlockDepth >= call.depth) operands.write(rows, sums, k == 0);
    }
  }
}

template <class Operands, class Call>
void multiply(const Call& call) {
  const Index items = call.batch.size();
  if (items == 0 || call.rows == 0 || call.columns == 0) return;
  const Index width =
      round_up(ceil_div(call.columns, ceil_div(call.columns, kWidest)), kPanelColumns);
  const Index strips = ceil_div(call.columns, width);
  // Rows are split no more than it takes to occupy the threads, as each band reads B again.
  const Index wanted_bands =
      std::max(ceil_div(call.rows, kTallest), ceil_div(num_threads(), items * strips));
  const Index height = round_up(ceil_div(call.rows, wanted_bands), kBlockRows);
  const Index bands = ceil_div(call.rows, height);
  const Index depth = std::clamp<Index>(call.depth, 1, kProductsPerTask);
  const Index grain = ceil_div(kProductsPerTask, std::min(height, call.rows) * depth * width);
  parallel_ranges(items * strips * bands, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index row = task % bands * height, column = task / bands % strips * width;
      multiply_part<Operands>(call, {task / bands / strips,
                                     {row, std::min(height, call.rows - row)},
                                     {column, std::min(width, call.columns - column)}});
    }
  });
}

}  // namespace

void integer_dot(const IntegerDotCall& call) { multiply<ByteOperands>(call); }
void integer_sum_dot(const DotCall& call) { multiply<FloatOperands>(call); }

}  // namespace fakelowp::FAKELOWP_ISA
