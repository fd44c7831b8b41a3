// Sums of whole rows in a device's order. Each row of the tile has a lane of its own.
#include "core/buffer.hpp"
#include "kernels/formulas/passes.hpp"
#include "kernels/vector/fused.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

struct Unrounded {
  F32 operator()(F32 x) const { return x; }
};

// A fold has a State, which `take` advances by one term and `merge` joins with a later one.

struct PlainSum {
  using State = F32;
  static constexpr int kOperands = 1;
  static F32 take(F32 sum, const F32* x, const auto& narrow) { return narrow(sum + x[0]); }
  static F32 merge(F32 a, F32 b, const auto& narrow) { return narrow(a + b); }
  static F32 convert(F32 sum, const auto& narrow) { return narrow(sum); }
  static F32 result(F32 sum) { return sum; }
};

struct FusedSum : PlainSum {
  static constexpr int kOperands = 2;
  static F32 take(F32 sum, const F32* x, Unrounded) { return fma(x[0], x[1], sum); }
  static F32 take(F32 sum, const F32* x, const Narrower& to) { return fma(x[0], x[1], sum, to); }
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

  static State take(State s, const F32* x, const auto& narrow) {
    const F32 gap = x[0] - s.mean;
    const F32 mean = narrow(s.mean + gap / static_cast<float>(s.count + 1));
    return {mean, narrow(s.squares + gap * (x[0] - mean)), s.count + 1};
  }

  static State merge(State a, State b, const auto& narrow) {
    if (!a.count || !b.count) return convert(a.count ? a : b, narrow);
    const float share = static_cast<float>(b.count) / static_cast<float>(a.count + b.count);
    const F32 gap = b.mean - a.mean;
    const F32 between = gap * gap * (static_cast<float>(a.count) * share);
    return {narrow(a.mean + gap * share), narrow(a.squares + b.squares + between),
            a.count + b.count};
  }

  static State convert(State s, const auto& narrow) {
    return {narrow(s.mean), narrow(s.squares), s.count};
  }
  static F32 result(State s) { return kResult == Reduction::running_mean ? s.mean : s.squares; }
};

// The sums of the dealt terms, in each of the device's lanes. Neighbouring lanes take neighbouring
// terms, so a vector of them reads a row as it lies, and only the sums are transposed.
template <int kOperands, class Take>
FAKELOWP_INLINE void sum_lanes(const SumSteps::Dealing dealing, const Place* x, Index rows,
                               F32* sums, Take take) {
  const Place a = x[0], b = x[kOperands - 1];
  for (Index lane = 0; lane < dealing.lanes; lane += kLanes) {
    F32 square[kLanes] = {};
    const Index width = dealing.lanes - lane;
    const auto advance = [&](Index live_rows, Index live_lanes) __attribute__((always_inline)) {
      for (Index k = lane; k < dealing.rounds * dealing.lanes; k += dealing.lanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i >= live_rows) break;
          const F32 terms[] = {load_first(a.data + i * a.pitch + k, live_lanes),
                               load_first(b.data + i * b.pitch + k, live_lanes)};
          square[i] = take(square[i], terms);
        }
      }
    };
    rows == kLanes&& width >= kLanes ? advance(kLanes, kLanes) : advance(rows, width);
    transpose(square);
    std::copy_n(square, std::min<Index>(width, kLanes), sums + lane);
  }
}

// Returns whether this kind of sum can be done so.
template <class Fold>
bool sum_lanes(const SumSteps& sum, const Narrower* roundings, const Place* x, Index rows,
               F32* sums) {
  const auto with = [&](auto take) {
    sum_lanes<Fold::kOperands>(sum.dealing, x, rows, sums, take);
  };
  if (sum.dealing.rounding == SumStep::kExact) {
    with([](F32 total, const F32* terms) { return Fold::take(total, terms, Unrounded{}); });
    return true;
  }
  const Narrower& rounding = roundings[sum.dealing.rounding];
  if (!rounding.is_quick() || !can_follow_odd(rounding.narrowing())) return false;
  rounding.specialise_quick([&](auto narrow) {
    if constexpr (Fold::kOperands == 1) {
      with([=](F32 total, const F32* terms) { return narrow(total + terms[0]); });
    } else {
      in_quick_state([&] {
        with([=](F32 total, const F32* terms) {
          return narrow(quick_fma_to_odd(terms[0], terms[1], total));
        });
      });
    }
  });
  return true;
}

// fetch(operand, k) is the k-th element of every row. `lane_sums` has done the terms of `dealt`.
template <class Fold, class Fetch>
F32 run_steps(const SumSteps& sum, const Narrower* roundings, const SumSteps::Dealing dealt,
              const typename Fold::State* lane_sums, typename Fold::State* stack, Fetch fetch) {
  using Kind = SumStep::Kind;
  typename Fold::State top{};
  const auto run = [&](const SumStep& step, const auto& narrow) __attribute__((always_inline)) {
    const bool resumes = step.is_fresh && step.first < dealt.lanes;
    if (step.kind == Kind::zero || step.is_fresh) {
      *stack++ = top;
      top = resumes ? lane_sums[step.first] : typename Fold::State{};
    }
    if (step.kind == Kind::add) top = Fold::merge(*--stack, top, narrow);
    if (step.kind == Kind::convert) top = Fold::convert(top, narrow);
    for (Index i = resumes ? dealt.rounds : 0; i < step.count; ++i) {
      const Index k = step.first + i * step.stride;
      const F32 x[] = {fetch(0, k), fetch(Fold::kOperands - 1, k)};
      top = Fold::take(top, x, narrow);
    }
  };
  for (const SumStep& step : sum.steps) {
    step.rounding == SumStep::kExact ? run(step, Unrounded{}) : run(step, roundings[step.rounding]);
  }
  return Fold::result(top);
}

// The columns from `first` on. It writes whole squares, so only aligned ones fit in `columns`.
void transpose_rows(const Place& x, Index rows, Index first, Index length, F32* columns) {
  F32 square[kLanes];
  for (Index k = first - first % kLanes; k < length; k += kLanes) {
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
  const Scratch scratch(sizeof(F32) * padded * Fold::kOperands +
                        sizeof(State) * (sum.dealing.lanes + sum.stack_depth) +
                        sizeof(Narrower) * sum.roundings.size());
  F32* const columns = scratch.as<F32>();
  State* const lane_sums = reinterpret_cast<State*>(columns + padded * Fold::kOperands);
  State* const stack = lane_sums + sum.dealing.lanes;
  Narrower* const roundings = reinterpret_cast<Narrower*>(stack + sum.stack_depth);
  for (std::size_t i = 0; i < sum.roundings.size(); ++i) {
    std::construct_at(roundings + i, sum.roundings[i]);
  }
  const Place x[] = {piece.places[pass.operands[0]],
                     piece.places[pass.operands[Fold::kOperands - 1]]};

  SumSteps::Dealing dealt;
  if constexpr (std::is_same_v<State, F32>) {
    const bool fills_vectors = 2 * sum.dealing.lanes >= kLanes;
    if (fills_vectors && sum_lanes<Fold>(sum, roundings, x, rows, lane_sums)) dealt = sum.dealing;
  }
  const auto finish = [&](auto fetch) {
    store(piece.places[pass.result].data,
          run_steps<Fold>(sum, roundings, dealt, lane_sums, stack, fetch));
  };
  if (rows == 1) return finish([&](int operand, Index k) { return splat(x[operand].data[k]); });
  for (int i = 0; i < Fold::kOperands; ++i) {
    transpose_rows(x[i], rows, dealt.rounds * dealt.lanes, sum.length, columns + i * padded);
  }
  finish([=](int operand, Index k) { return columns[operand * padded + k]; });
}

}  // namespace

Pass::Run ordered_pass(Reduction op) {
  if (op == Reduction::dot) return fold_rows<FusedSum>;
  if (op == Reduction::running_mean) return fold_rows<Moments<Reduction::running_mean>>;
  if (op == Reduction::running_squares) return fold_rows<Moments<Reduction::running_squares>>;
  return fold_rows<PlainSum>;
}

}  // namespace fakelowp::FAKELOWP_ISA
