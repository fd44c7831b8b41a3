// NNPI's multiply-add, and its interpolated sigmoid, tanh and swish. Those depend on 16 bits only,
// so they are evaluated once for every fp16 value and then looked up.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/functions.hpp"
#include "kernels/nnpi.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 16;

// The interval that `position` falls in. NaN takes the first; its result is NaN anyway.
I32 interval(F32 position, float last) {
  return to_int(position == position ? clamp(floor(position), 0, last) : F32{});
}

F32 sigmoid(F32 v, const float* knots) {
  const F32 u = clamp(v, -18, 10), gain = splat(9.140625f);
  const I32 j = interval(half(fma(u, gain, splat(164.5f))), 254);
  const F32 p = half(half(u - half(to_float(j) * (7.0f / 64) - 18)) * gain);
  const F32 left = gather(knots, j), right = gather(knots, j + 1);
  return half(half(right * p) + half(fma(-p, left, left)));
}

F32 tanh(F32 v, I32 bits, const float* bases, const float* slopes) {
  const I32 offset = (bits & 0x7FFF) - 0x2740;
  const I32 j = at_most(at_least(offset >> 6, I32{}), splat<I32>(117));
  const F32 line = half(fma(to_float(offset & 63), gather(slopes, j), gather(bases, j)));
  return with_sign_of(offset < 0 ? abs(v) : offset < 0x4482 - 0x2740 ? line : splat(1), v);
}

F32 swish(F32 v, const float* knots) {
  const F32 u = at_least(v, splat(-20.5f)), gain = splat(13.4765625f);
  const I32 j = interval(mac(u, gain, splat(276.25f)), 382);
  const F32 p = half(half(u - mac(splat(19.0f / 256), to_float(j), splat(-20.5f))) * gain);
  const F32 left = half(gather(knots, j));
  const F32 y = half(half(gather(knots, j + 1) * p) + mac(-p, left, left));
  return ((v <= 8) & (v != 0)) ? y : v;
}

}  // namespace

void tabulate(TableFunction function, const float* coefficients, float* table) {
  parallel_for(1, [=](Index) {
    for (int first = 0; first < kHalfValues; first += kLanes) {
      const I32 bits = lane_numbers() + first;
      const F32 v = from_half_bits(bits);
      store(table + first, function == TableFunction::sigmoid ? sigmoid(v, coefficients)
                           : function == TableFunction::swish
                               ? swish(v, coefficients)
                               : tanh(v, bits, coefficients, coefficients + kTanhSegments));
    }
  });
}

void look_up(const float* table, const float* x, float* out, Index size) {
  parallel_ranges(size, kGrain, [=](Index begin, Index end) {
    for (Index i = begin; i < end; i += kLanes) {
      store_first(out + i, gather(table, to_half_bits(load_first(x + i, end - i))), end - i);
    }
  });
}

void multiply_add(const float* a, const MapCall& call) {
  parallel_ranges(call.walk.size(), kGrain, [&](Index begin, Index end) {
    call.walk.for_each_run(begin, end, [&](Index position, Walk::Offsets at, Index count) {
      const Walk::Axis step = call.walk.innermost();
      const Narrower read(call.read), write(call.write);
      for (Index i = 0; i < count; i += kLanes) {
        const F32 result = mac(read(load_first(a + position + i, count - i)),
                               load_strided(call.a + at.a + i * step.a, step.a, count - i),
                               load_strided(call.b + at.b + i * step.b, step.b, count - i));
        store_first(call.out + position + i, write(result), count - i);
      }
    });
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
