// Element-wise operators: round the operands, compute in float32, round the result.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/functions.hpp"
#include "kernels/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 15;

template <class Function>
void map(const MapCall& call, Function function) {
  parallel_ranges(call.walk.size(), kGrain, [&](Index begin, Index end) {
    call.walk.for_each_run(begin, end, [&](Index position, Walk::Offsets at, Index count) {
      const Narrower read(call.read), write(call.write);
      const Walk::Axis step = call.walk.innermost();
      const float *const a = call.a + at.a, *const b = call.b + at.b;
      float* const out = call.out + position;
      for (Index i = 0; i < count; i += kLanes) {
        const F32 x = read(load_strided(a + i * step.a, step.a, count - i));
        if constexpr (std::is_invocable_v<Function, F32>) {
          store_first(out + i, write(function(x)), count - i);
        } else {
          const F32 y = read(load_strided(b + i * step.b, step.b, count - i));
          store_first(out + i, write(function(x, y)), count - i);
        }
      }
    });
  });
}

template <F64 (*kFunction)(F64)>
void map_in_double(const MapCall& call) {
  map(call, [](F32 x) {
    const Wide wide = widen(x);
    return to_float({kFunction(wide.low), kFunction(wide.high)});
  });
}

FAKELOWP_INLINE F32 sign(F32 x) { return abs(x) > 0 ? with_sign_of(splat(1), x) : abs(x); }

}  // namespace

void unary(Unary op, const MapCall& call) {
  // clang-format off
  switch (op) {
    case Unary::identity: return map(call, [](F32 x) { return x; });
    case Unary::abs:      return map(call, [](F32 x) { return abs(x); });
    case Unary::neg:      return map(call, [](F32 x) { return -x; });
    case Unary::relu:     return map(call, [](F32 x) { return at_least(x, F32{}); });
    case Unary::floor:    return map(call, [](F32 x) { return floor(x); });
    case Unary::ceil:     return map(call, [](F32 x) { return -floor(-x); });
    case Unary::rint:     return map(call, [](F32 x) { return rint(x); });
    case Unary::round_away: return map(call, [](F32 x) { return round_away(x); });
    case Unary::sign:     return map(call, [](F32 x) { return sign(x); });
    case Unary::sqrt:     return map(call, [](F32 x) { return sqrt(x); });
    case Unary::exp:      return map_in_double<exp>(call);
    case Unary::expm1:    return map_in_double<expm1>(call);
    case Unary::log:      return map_in_double<log>(call);
    case Unary::log1p:    return map_in_double<log1p>(call);
    case Unary::tanh:     return map_in_double<tanh>(call);
    case Unary::sigmoid:  return map_in_double<sigmoid>(call);
    case Unary::softplus: return map_in_double<softplus>(call);
    case Unary::erf:      return map_in_double<erf>(call);
    case Unary::sin:      return map_in_double<sin>(call);
    case Unary::cos:      return map_in_double<cos>(call);
  }
  // clang-format on
}

void binary(Binary op, const MapCall& call) {
  // clang-format off
  switch (op) {
    case Binary::add: return map(call, [](F32 a, F32 b) { return a + b; });
    case Binary::sub: return map(call, [](F32 a, F32 b) { return a - b; });
    case Binary::mul: return map(call, [](F32 a, F32 b) { return a * b; });
    case Binary::div: return map(call, [](F32 a, F32 b) { return a / b; });
    case Binary::max: return map(call, [](F32 a, F32 b) { return maximum(a, b); });
    case Binary::min: return map(call, [](F32 a, F32 b) { return minimum(a, b); });
    case Binary::pow: return map(call, [](F32 a, F32 b) { return pow(a, b); });
  }
  // clang-format on
}

}  // namespace fakelowp::FAKELOWP_ISA
