// Reductions and softmax. Each output folds its own line in ascending order, in its own lane.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/functions.hpp"
#include "kernels/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 15;

Index lines_per_task(Index length) { return round_up(ceil_div(kGrain, length + 1), kLanes); }

// Folds up to kLanes contiguous rows, which a transposition turns into lanes.
template <class Fold>
F32 fold_rows(const float* x, Index rows, Index length, float start, Fold fold) {
  F32 totals = splat(start);
  for (Index k = 0; k < length; k += kLanes) {
    F32 square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < rows ? load_first(x + i * length + k, length - k) : F32{};
    }
    transpose(square);
    for (int i = 0; i < std::min<Index>(kLanes, length - k); ++i) totals = fold(totals, square[i]);
  }
  return totals;
}

template <class Combine>
void reduce_with(const LinesCall& call, float start, Combine combine) {
  const Index outer = call.lines.outer, length = call.lines.length, inner = call.lines.inner;
  const Narrower read(call.read), write(call.write);
  const auto fold = [=](F32 totals, F32 x) { return combine(totals, read(x)); };
  if (inner == 1) {
    return parallel_ranges(outer, lines_per_task(length), [&](Index begin, Index end) {
      for (Index row = begin; row < end; row += kLanes) {
        const F32 totals = fold_rows(call.x + row * length, end - row, length, start, fold);
        store_first(call.out + row, write(totals), end - row);
      }
    });
  }
  Walk outputs;
  outputs.axes[outputs.rank++] = {outer, length * inner, 0};
  outputs.axes[outputs.rank++] = {inner, 1, 0};
  parallel_ranges(
      outer * inner, std::max<Index>(lines_per_task(length), 256), [&](Index begin, Index end) {
        outputs.for_each_run(begin, end, [&](Index position, Walk::Offsets at, Index count) {
          float* const out = call.out + position;
          std::fill_n(out, count, start);
          for (Index k = 0; k < length; ++k) {
            const float* const x = call.x + at.a + k * inner;
            for (Index i = 0; i < count; i += kLanes) {
              store_first(out + i,
                          fold(load_first(out + i, count - i), load_first(x + i, count - i)),
                          count - i);
            }
          }
          for (Index i = 0; i < count; i += kLanes) {
            store_first(out + i, write(load_first(out + i, count - i)), count - i);
          }
        });
      });
}

// Skips NaN, which reaches every output of a softmax anyway, through the sum.
float largest_of(const float* x, Index length) {
  F32 lanes = splat(-kInfinity);
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes) lanes = at_least(lanes, load(x + i));
  float largest = -kInfinity;
  for (int lane = 0; lane < kLanes; ++lane) largest = at_least(largest, lanes[lane]);
  for (; i < length; ++i) largest = at_least(largest, x[i]);
  return largest;
}

void softmax_rows(const LinesCall& call, Index first, Index rows) {
  const Index length = call.lines.length;
  const Narrower read(call.read), write(call.write);
  float* const out = call.out + first * length;
  for (Index row = 0; row < rows; ++row) {
    const float* const x = call.x + (first + row) * length;
    const float largest = read(largest_of(x, length));
    for (Index i = 0; i < length; i += kLanes) {
      const Wide gap = widen(read(load_first(x + i, length - i)) - largest);
      store_first(out + row * length + i, to_float({exp(gap.low), exp(gap.high)}), length - i);
    }
  }
  const F32 sums = fold_rows(out, rows, length, 0, [](F32 a, F32 b) { return a + b; });
  for (Index row = 0; row < rows; ++row) {
    float* const y = out + row * length;
    for (Index i = 0; i < length; i += kLanes) {
      store_first(y + i, write(load_first(y + i, length - i) / sums[row]), length - i);
    }
  }
}

}  // namespace

void reduce(Reduction op, const LinesCall& call) {
  // clang-format off
  switch (op) {
    case Reduction::sum:  return reduce_with(call, 0, [](F32 a, F32 b) { return a + b; });
    case Reduction::prod: return reduce_with(call, 1, [](F32 a, F32 b) { return a * b; });
    case Reduction::max:  return reduce_with(call, -kInfinity, [](F32 a, F32 b) { return maximum(a, b); });
    case Reduction::min:  return reduce_with(call, kInfinity, [](F32 a, F32 b) { return minimum(a, b); });
  }
  // clang-format on
}

void softmax(const LinesCall& call) {
  parallel_ranges(call.lines.outer, lines_per_task(call.lines.length), [&](Index begin, Index end) {
    for (Index row = begin; row < end; row += kLanes) {
      softmax_rows(call, row, std::min<Index>(kLanes, end - row));
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
