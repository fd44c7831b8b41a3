// Fused chains whose k is dealt into lanes or other short pieces.
//
// Such a piece is too short to pay for loading and storing a block of sums. So a tile of outputs
// stays in registers through all the steps, and both operands are laid out in the order in which
// the steps take k.
#include "core/threads.hpp"
#include "kernels/products/packed.hpp"
#include "kernels/vector/copy.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

using Kind = SumStep::Kind;

constexpr Index kShortPiece = 64;
constexpr Index kBandFloats = 1 << 16;                  // A band of A stays in L2.
constexpr int kLonePanels = ceil_div(8, kTileVectors);  // Enough sums to hide the latency.
constexpr int kLoneVectors = kLonePanels * kTileVectors;
constexpr Index kMostLoneRows = 2;
constexpr int kMostSums = std::max(kTileRows * kTileVectors, kLoneVectors);

// The corner of a tile in the output, and the columns that are left from there.
struct Corner {
  float* out;
  Index stride;
  Index columns;
};

__attribute__((noinline)) void convert_all(F32* sums, int count, const Narrower& narrow) {
  for (int i = 0; i < count; ++i) sums[i] = narrow(sums[i]);
}

template <int kCount, class Body>
FAKELOWP_INLINE void unrolled(Body body) {
  [&]<int... i>(std::integer_sequence<int, i...>)
      __attribute__((always_inline)) { (body(i), ...); }(std::make_integer_sequence<int, kCount>());
}

// `a` is [position][kTileRows], and fetch(position, k, vector) is B. `position` counts the terms.
template <int kRows, int kVectors, class Fetch>
void run_tile(const SumSteps& sum, const float* a, Fetch fetch, F32* stack, Corner corner,
              const Narrower& write) {
  constexpr int kSums = kRows * kVectors;
  const auto place = [=](int i) {
    return corner.out + i / kVectors * corner.stride + i % kVectors * kLanes;
  };
  const auto width = [=](int i) {
    return std::max<Index>(corner.columns - i % kVectors * kLanes, 0);
  };
  F32 top[kSums] = {};
  const auto spill = [&] { unrolled<kSums>([&](int i) { stack[i] = top[i]; }); };
  const auto reload = [&] { unrolled<kSums>([&](int i) { top[i] = stack[i]; }); };

  Index position = 0;
  for (const SumStep& step : sum.steps) {
    if (step.is_fresh || step.kind == Kind::zero || step.kind == Kind::start) {
      spill();
      stack += kSums;
      unrolled<kSums>([&](int i) { top[i] = F32{}; });
    }
    if (step.kind == Kind::terms) {
      for (Index k = step.first, end = position + step.count; position < end;
           ++position, k += step.stride) {
        F32 b[kVectors];
        unrolled<kVectors>([&](int j) { b[j] = fetch(position, k, j); });
        unrolled<kSums>([&](int i) {
          top[i] = fma(splat(a[position * kTileRows + i / kVectors]), b[i % kVectors], top[i]);
        });
      }
      continue;
    }
    if (step.kind == Kind::add) {
      stack -= kSums;
      unrolled<kSums>([&](int i) { top[i] = stack[i] + top[i]; });
    } else if (step.kind == Kind::start) {
      for (int i = 0; i < kSums; ++i) stack[i] = load_first(place(i), width(i));
      reload();
    }
    if (step.rounding != SumStep::kExact) {
      spill();
      convert_all(stack, kSums, Narrower(sum.roundings[step.rounding]));
      reload();
    }
  }
  spill();
  convert_all(stack, kSums, write);
  for (int i = 0; i < kSums; ++i) store_first(place(i), stack[i], width(i));
}

template <int kRows = kTileRows>
void run_fitting_tile(Index rows, const SumSteps& sum, const float* a, const float* b, F32* stack,
                      Corner corner, const Narrower& write) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return run_fitting_tile<kRows - 1>(rows, sum, a, b, stack, corner, write);
  }
  const auto fetch = [b](Index position, Index, int j) {
    return load(b + position * kPanelColumns + j * kLanes);
  };
  run_tile<kRows, kTileVectors>(sum, a, fetch, stack, corner, write);
}

// One band of rows, against some of the columns.
class Band {
 public:
  Band(const DotCall& call, const std::vector<Index>& ks, Index item, Index first_row, Index rows)
      : call_(call),
        sum_(*call.sum_steps),
        ks_(ks),
        jumps_(!std::is_sorted(ks.begin(), ks.end())),
        offsets_(call.batch.offsets(item)),
        rows_(rows),
        padded_(round_up(call.depth, kLanes)),
        write_(call.write),
        out_(call.out + (item * call.rows + first_row) * call.columns),
        scratch_(sizeof(F32) * kMostSums * (sum_.stack_depth + 1) +
                 sizeof(float) * padded_ * (2 * kPanelColumns + round_up(rows, kTileRows))),
        stack_(scratch_.as<F32>()),
        in_order_of_k_(reinterpret_cast<float*>(stack_ + kMostSums * (sum_.stack_depth + 1))),
        b_(in_order_of_k_ + padded_ * kPanelColumns),
        a_(b_ + padded_ * kPanelColumns) {
    static_assert(kTileRows <= kPanelColumns, "a tile's rows borrow the room of a panel");
    const Source a{call.a.data, call.a_element, offsets_.a, call.a.row_stride,
                   call.a.column_stride};
    for (Index row = 0; row < rows; row += kTileRows) {
      const Index count = std::min<Index>(kTileRows, rows - row);
      copy_rounded(a.at(first_row + row, 0), count, call.depth, Narrower(call.read_a),
                   in_order_of_k_, padded_);
      for (Index i = 0; i < count; ++i) {
        const float* const from = in_order_of_k_ + i * padded_;
        float* const to = a_ + row * padded_ + i;
        for (Index at = 0; at < call.depth; ++at) to[at * kTileRows] = from[ks[at]];
      }
    }
  }

  void run(Index column, Index end) {
    if (call_.packed && rows_ <= kMostLoneRows) {
      for (; column + kLoneVectors * kLanes <= end; column += kLoneVectors * kLanes) {
        jumps_ ? run_in_place<true>(column) : run_in_place<false>(column);
      }
    }
    for (; column < end; column += kPanelColumns) {
      check_interrupt();
      lay_out_panel(column);
      for (Index row = 0; row < rows_; row += kTileRows) {
        run_fitting_tile(rows_ - row, sum_, a_ + row * padded_, b_, stack_, corner(row, column),
                         write_);
      }
    }
  }

 private:
  Corner corner(Index row, Index column) const {
    return {out_ + row * call_.columns + column, call_.columns, call_.columns - column};
  }

  // If the steps jump about in the weights, the next panels are fetched meanwhile, in order.
  template <bool kJumps>
  void run_in_place(Index column) {
    const Index depth = call_.depth;
    const Index bytes = call_.packed->encoding == Encoding::float32 ? 4 : 2;
    const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(call_.packed->panels.as<char>()) +
                                (column + kLoneVectors * kLanes) * depth * bytes;
    with_elements(*call_.packed, [&](auto element) {
      const auto fetch = [=](Index position, Index k, int j) {
        if (kJumps && j % 2 == 0) {
          const Index ahead = (position * kLoneVectors + j) * kLanes * bytes;
          __builtin_prefetch(reinterpret_cast<const char*>(next + ahead), 0, 2);
        }
        return element((column + j / kTileVectors * kPanelColumns) * depth + k * kPanelColumns +
                       j % kTileVectors * kLanes);
      };
      for (Index row = 0; row < rows_; ++row) {
        run_tile<1, kLoneVectors>(sum_, a_ + row, fetch, stack_, corner(row, column), write_);
      }
    });
  }

  void lay_out_panel(Index column) {
    const auto permute = [&](auto element, Index first) {
      for (Index at = 0; at < call_.depth; ++at) {
        for (Index j = 0; j < kPanelColumns; j += kLanes) {
          store(b_ + at * kPanelColumns + j, element(first + ks_[at] * kPanelColumns + j));
        }
      }
    };
    if (call_.packed) {
      return with_elements(*call_.packed, [&](auto in) { permute(in, column * call_.depth); });
    }
    Source b{call_.b.data, call_.b_element, offsets_.b, call_.b.row_stride, call_.b.column_stride};
    b.row_offsets = call_.b_row_offsets;
    b.column_offsets = call_.b_column_offsets;
    copy_rounded(b.at(0, column), call_.depth, std::min(kPanelColumns, call_.columns - column),
                 Narrower(call_.read_b), in_order_of_k_, kPanelColumns);
    permute([from = in_order_of_k_](Index i) { return load(from + i); }, 0);
  }

  const DotCall& call_;
  const SumSteps& sum_;
  const std::vector<Index>& ks_;
  const bool jumps_;
  const Walk::Offsets offsets_;
  const Index rows_, padded_;
  const Narrower write_;
  float* const out_;
  const Scratch scratch_;
  F32* const stack_;
  float *const in_order_of_k_, *const b_, *const a_;
};

std::vector<Index> ks_in_order(const SumSteps& sum) {
  std::vector<Index> ks;
  ks.reserve(sum.length);
  for (const SumStep& step : sum.steps) {
    for (Index i = 0; i < step.count; ++i) ks.push_back(step.first + i * step.stride);
  }
  return ks;
}

}  // namespace

bool is_ordered_chain(const DotCall& call) {
  const Chain* const chain = std::get_if<Chain>(&call.unit);
  if (!call.sum_steps || !chain || !is_fused_in_float32(*chain) || !call.depth) return false;
  Index pieces = 0;
  for (const SumStep& step : call.sum_steps->steps) {
    if (step.kind == Kind::terms) pieces += step.stride == 1 ? 1 : step.count;
  }
  return call.depth < pieces * kShortPiece || (call.packed && call.rows <= kMostLoneRows);
}

void ordered_chain_dot(const DotCall& call) {
  const std::vector<Index> ks = ks_in_order(*call.sum_steps);
  const Index most_rows = std::max<Index>(kBandFloats / call.depth, kBlockRows / 2);
  const Index height = round_up(ceil_div(call.rows, ceil_div(call.rows, most_rows)), kTileRows);
  const Index bands = ceil_div(call.rows, height), items = call.batch.size();
  // Columns are split only to occupy threads, as each part lays A out again.
  const Index work = height * call.depth;
  const Index share = ceil_div(call.columns, ceil_div(num_threads(), items * bands));
  const Index width = round_up(std::max(share, kProductsPerTask / work), kLoneVectors * kLanes);
  const Index strips = ceil_div(call.columns, width);
  const Index grain = ceil_div(kProductsPerTask, work * std::min(width, call.columns));
  parallel_ranges(items * bands * strips, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index column = task % strips * width, row = task / strips % bands * height;
      Band(call, ks, task / strips / bands, row, std::min(height, call.rows - row))
          .run(column, std::min(column + width, call.columns));
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
