// Sums of whole rows in a device's order. Each row of the tile has a lane of its own.
#include "core/buffer.hpp"
#include "kernels/passes.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

// A fold has a State, which `take` advances by one term and `merge` joins with a later one.

struct PlainSum {
  using State = F32;
  static constexpr int kOperands = 1;
  static F32 take(F32 sum, const F32* x, auto narrow) { return narrow(sum + x[0]); }
  static F32 merge(F32 a, F32 b, auto narrow) { return narrow(a + b); }
  static F32 convert(F32 sum, auto narrow) { return narrow(sum); }
  static F32 result(F32 sum) { return sum; }
};

struct FusedSum : PlainSum {
  static constexpr int kOperands = 2;
  static F32 take(F32 sum, const F32* x, auto narrow) { return narrow(fma(x[0], x[1], sum)); }
};

// Welford's update, and the merge of Chan, Golub and LeVeque.
template <Reduction kResult>
struct Moments {
  struct State {
    F32 mean;
    F32 squares;
    Index count;
  };
  static constexpr int kOperands = 1;

  static State take(State s, const F32* x, auto narrow) {
    const F32 gap = x[0] - s.mean;
    const F32 mean = narrow(s.mean + gap / static_cast<float>(s.count + 1));
    return {mean, narrow(s.squares + gap * (x[0] - mean)), s.count + 1};
  }

  static State merge(State a, State b, auto narrow) {
    if (!a.count || !b.count) return convert(a.count ? a : b, narrow);
    const float share = static_cast<float>(b.count) / static_cast<float>(a.count + b.count);
    const F32 gap = b.mean - a.mean;
    const F32 between = gap * gap * (static_cast<float>(a.count) * share);
    return {narrow(a.mean + gap * share), narrow(a.squares + b.squares + between),
            a.count + b.count};
  }

  static State convert(State s, auto narrow) {
    return {narrow(s.mean), narrow(s.squares), s.count};
  }
  static F32 result(State s) { return kResult == Reduction::running_mean ? s.mean : s.squares; }
};

// fetch(operand, k) is the k-th element of every row.
template <class Fold, class Fetch>
F32 run_steps(const SumSteps& sum, typename Fold::State* stack, Fetch fetch) {
  using Kind = SumStep::Kind;
  typename Fold::State top{};
  const auto run = [&](const SumStep& step, auto narrow) __attribute__((always_inline)) {
    if (step.kind == Kind::zero || step.is_fresh) {
      *stack++ = top;
      top = typename Fold::State{};
    }
    if (step.kind == Kind::add) top = Fold::merge(*--stack, top, narrow);
    if (step.kind == Kind::convert) top = Fold::convert(top, narrow);
    for (Index i = 0, k = step.first; i < step.count; ++i, k += step.stride) {
      const F32 x[] = {fetch(0, k), fetch(Fold::kOperands - 1, k)};
      top = Fold::take(top, x, narrow);
    }
  };
  for (const SumStep& step : sum.steps) {
    if (step.rounding == SumStep::kExact) {
      run(step, [](F32 x) { return x; });
    } else {
      run(step, Narrower(sum.roundings[step.rounding]));
    }
  }
  return Fold::result(top);
}

void transpose_rows(const Place& x, Index rows, Index length, F32* columns) {
  F32 square[kLanes];
  for (Index k = 0; k < length; k += kLanes) {
    if (rows == kLanes && k + kLanes <= length) {
      load_transposed(x.data + k, x.pitch, square);
    } else {
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < rows ? load_first(x.at(i, k), length - k) : F32{};
      }
      transpose(square);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) columns[k + i] = square[i];
  }
}

// It runs once for a tile, like any pass on per-row values, which sees the rows as its columns.
template <class Fold>
void fold_rows(const Pass& pass, const Piece& piece) {
  using State = typename Fold::State;
  const SumSteps& sum = *pass.sum_steps;
  const Index rows = piece.columns, padded = rows == 1 ? 0 : round_up(sum.length, kLanes);
  const Scratch scratch(sizeof(F32) * padded * Fold::kOperands + sizeof(State) * sum.stack_depth);
  F32* const columns = scratch.as<F32>();
  State* const stack = reinterpret_cast<State*>(columns + padded * Fold::kOperands);
  const Place x[] = {piece.places[pass.operands[0]],
                     piece.places[pass.operands[Fold::kOperands - 1]]};
  float* const out = piece.places[pass.result].data;
  if (rows == 1) {
    const auto lone = [&](int operand, Index k) { return splat(x[operand].data[k]); };
    return store(out, run_steps<Fold>(sum, stack, lone));
  }
  for (int i = 0; i < Fold::kOperands; ++i) {
    transpose_rows(x[i], rows, sum.length, columns + i * padded);
  }
  const auto transposed = [=](int operand, Index k) { return columns[operand * padded + k]; };
  store(out, run_steps<Fold>(sum, stack, transposed));
}

}  // namespace

Pass::Run ordered_pass(Reduction op) {
  if (op == Reduction::dot) return fold_rows<FusedSum>;
  if (op == Reduction::running_mean) return fold_rows<Moments<Reduction::running_mean>>;
  if (op == Reduction::running_squares) return fold_rows<Moments<Reduction::running_squares>>;
  return fold_rows<PlainSum>;
}

}  // namespace fakelowp::FAKELOWP_ISA
