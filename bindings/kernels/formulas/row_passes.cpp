// The passes that reduce rows. They take each row's pieces in order, and a tile's rows at once.
#include "kernels/formulas/functions.hpp"
#include "kernels/formulas/passes.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

// Folds `count` columns into `totals`. A transposition gives each row a lane of its own.
template <class Combine>
FAKELOWP_INLINE F32 fold(F32 totals, const float* x, Index pitch, Index rows, Index count,
                         Combine combine) {
  if (rows == 1) {
    float total = totals[0];
    for (Index k = 0; k < count; ++k) total = combine(total, x[k]);
    return splat(total);
  }
  F32 square[kLanes];
  Index k = 0;
  for (; rows == kLanes && k + kLanes <= count; k += kLanes) {
    load_transposed(x + k, pitch, square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) totals = combine(totals, square[i]);
  }
  for (; k < count; k += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < rows ? load_first(x + i * pitch + k, count - k) : F32{};
    }
    transpose(square);
    for (int i = 0; i < std::min<Index>(kLanes, count - k); ++i) {
      totals = combine(totals, square[i]);
    }
  }
  return totals;
}

bool is_last(const Piece& piece) { return piece.column + piece.columns == piece.length; }

int levels_of(Index length, Index block) {
  int levels = 1;
  for (; block && length > block; length = ceil_div(length, block)) ++levels;
  return levels;
}

void carry(Sums& sums, int level) {
  sums.totals[level + 1] += sums.totals[level];
  ++sums.counts[level + 1];
  sums.totals[level] = F32{};
  sums.counts[level] = 0;
}

void sum_rows(const Pass& pass, const Piece& piece) {
  Sums& sums = piece.sums[pass.array];
  const int top = levels_of(piece.length, pass.sum_block) - 1;
  const Index block = top ? pass.sum_block : piece.length;
  for (int level = 0; piece.column == 0 && level <= top; ++level) {
    sums.totals[level] = F32{};
    sums.counts[level] = 0;
  }
  const Place& x = piece.places[pass.operands[0]];
  for (Index done = 0; done < piece.columns;) {
    const Index count = std::min(piece.columns - done, block - sums.counts[0]);
    sums.totals[0] = fold(sums.totals[0], x.at(0, piece.column) + done, x.pitch, piece.rows, count,
                          [](auto a, auto b) { return a + b; });
    sums.counts[0] += count;
    done += count;
    for (int level = 0; level < top && sums.counts[level] == block; ++level) carry(sums, level);
  }
  if (!is_last(piece)) return;
  for (int level = 0; level < top; ++level) {
    if (sums.counts[level]) carry(sums, level);
  }
  store(piece.places[pass.result].data, sums.totals[top]);
}

void multiply_rows(const Pass& pass, const Piece& piece) {
  float* const out = piece.places[pass.result].data;
  const Place& x = piece.places[pass.operands[0]];
  const F32 start = piece.column ? load(out) : splat(1);
  store(out, fold(start, x.at(0, piece.column), x.pitch, piece.rows, piece.columns,
                  [](auto a, auto b) { return a * b; }));
}

// An extreme does not depend on the order, so a row's lanes are its columns. The quick comparison
// skips NaN and takes the two zeros for equal; a row that has such a result is done again.
template <bool kLargest>
void extreme_of_rows(const Pass& pass, const Piece& piece) {
  const auto exactly = [](F32 a, F32 b) { return kLargest ? maximum(a, b) : minimum(a, b); };
  const auto quickly = [](F32 a, F32 b) { return kLargest ? at_least(a, b) : at_most(a, b); };
  const F32 neutral = splat(kLargest ? -kInfinity : kInfinity);
  float* const out = piece.places[pass.result].data;
  F32 square[kLanes];
  std::fill_n(square, kLanes, neutral);
  for (Index i = 0; i < piece.rows; ++i) {
    const float* const x = piece.places[pass.operands[0]].at(i, piece.column);
    const auto over_row = [&](auto combine, auto note) {
      F32 lanes = neutral;
      Index j = 0;
      for (; j + kLanes <= piece.columns; j += kLanes) lanes = combine(lanes, note(load(x + j)));
      const int rest = static_cast<int>(piece.columns - j);
      if (rest)
        lanes = combine(lanes, note(lane_numbers() < rest ? load_first(x + j, rest) : neutral));
      return lanes;
    };
    I32 unordered{};
    square[i] = over_row(quickly, [&](F32 v) { return unordered |= v != v, v; });
    if (any(unordered | (square[i] == 0))) square[i] = over_row(exactly, [](F32 v) { return v; });
  }
  transpose(square);
  F32 extremes = piece.column ? load(out) : neutral;
  for (const F32 lanes : square) extremes = exactly(extremes, lanes);
  store(out, extremes);
}

}  // namespace

Pass::Run reduce_pass(Reduction op) {
  if (op == Reduction::sum) return sum_rows;
  if (op == Reduction::prod) return multiply_rows;
  return op == Reduction::max ? extreme_of_rows<true> : extreme_of_rows<false>;
}

}  // namespace fakelowp::FAKELOWP_ISA
