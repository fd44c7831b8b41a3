// Reductions along another axis than the last. Each output folds its line in order, in its own
// lane.
#include <stdexcept>

#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/formulas/functions.hpp"
#include "kernels/vector/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 15;

Index lines_per_task(Index length) { return round_up(ceil_div(kGrain, length + 1), kLanes); }

template <class Combine>
void reduce_with(const LinesCall& call, float start, Combine combine) {
  const Index outer = call.lines.outer, length = call.lines.length, inner = call.lines.inner;
  const Narrower read(call.read), write(call.write);
  const auto fold = [=](F32 totals, F32 x) { return combine(totals, read(x)); };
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

}  // namespace

void reduce(Reduction op, const LinesCall& call) {
  // clang-format off
  switch (op) {
    case Reduction::sum:  return reduce_with(call, 0, [](F32 a, F32 b) { return a + b; });
    case Reduction::prod: return reduce_with(call, 1, [](F32 a, F32 b) { return a * b; });
    case Reduction::max:  return reduce_with(call, -kInfinity, [](F32 a, F32 b) { return maximum(a, b); });
    case Reduction::min:  return reduce_with(call, kInfinity, [](F32 a, F32 b) { return minimum(a, b); });
    default: throw std::invalid_argument("this reduction needs an order");
  }
  // clang-format on
}

}  // namespace fakelowp::FAKELOWP_ISA
