// Float32 functions of the libraries that PyTorch calls on an x86 CPU, which work in float64.
// kernels/reference/formulas/cpu_libraries.py says where the methods come from.
#pragma once

#include "kernels/formulas/functions.hpp"

namespace fakelowp::FAKELOWP_ISA {

FAKELOWP_INLINE F64 glibc_exp(F64 x) {
  // 2^(i / 32)
  static constexpr double kPowers[] = {
      0x1.0000000000000p+0, 0x1.059b0d3158574p+0, 0x1.0b5586cf9890fp+0, 0x1.11301d0125b51p+0,
      0x1.172b83c7d517bp+0, 0x1.1d4873168b9aap+0, 0x1.2387a6e756238p+0, 0x1.29e9df51fdee1p+0,
      0x1.306fe0a31b715p+0, 0x1.371a7373aa9cbp+0, 0x1.3dea64c123422p+0, 0x1.44e086061892dp+0,
      0x1.4bfdad5362a27p+0, 0x1.5342b569d4f82p+0, 0x1.5ab07dd485429p+0, 0x1.6247eb03a5585p+0,
      0x1.6a09e667f3bcdp+0, 0x1.71f75e8ec5f74p+0, 0x1.7a11473eb0187p+0, 0x1.82589994cce13p+0,
      0x1.8ace5422aa0dbp+0, 0x1.93737b0cdc5e5p+0, 0x1.9c49182a3f090p+0, 0x1.a5503b23e255dp+0,
      0x1.ae89f995ad3adp+0, 0x1.b7f76f2fb5e47p+0, 0x1.c199bdd85529cp+0, 0x1.cb720dcef9069p+0,
      0x1.d5818dcfba487p+0, 0x1.dfc97337b9b5fp+0, 0x1.ea4afa2a490dap+0, 0x1.f50765b6e4540p+0};
  constexpr double kShifter = 0x1.8p52, kSteps = 32 * kLog2E;
  // A float32 times either part is exact, which stands in for a fused multiply-add.
  constexpr double kHigh = static_cast<float>(kSteps), kLow = kSteps - kHigh;
  x = clamp(x, -200, 200);
  const F64 shifted = x * kSteps + kShifter;
  const F64 r = (x * kHigh - (shifted - kShifter) + x * kLow) * (1.0 / 32);
  const U64 steps = (U64)shifted;
  F64 power{};
  for (int lane = 0; lane < kLanes / 2; ++lane) power[lane] = kPowers[steps[lane] % 32];
  const F64 fraction =
      (0x1.c6af84b912394p-5 * r + 0x1.ebfce50fac4f3p-3) * (r * r) + (0x1.62e42ff0c52d6p-1 * r + 1);
  return fraction * (power * (F64)(((steps >> 5) + 1023) << 52));
}

// MKL's sin(x + quarter_turns * pi / 2), for 0 or 1 of those. Beyond 10,000, the accurate one.
template <int kQuarterTurns>
FAKELOWP_INLINE F32 mkl_sine(F32 x) {
  constexpr float kLargestAngle = 10000, kInversePi = static_cast<float>(0.5 / kHalfPi);
  constexpr float kShift = static_cast<float>(kQuarterTurns * kHalfPi);
  static constexpr std::array kSeries{-0.16666659550428337, 0.008333066246101976,
                                      -0.00019809602903419482, 2.605780641098888e-06};
  const auto reduced = [](F64 angle, F64 nearest) {
    const F64 turns = nearest - 0.5 * kQuarterTurns;
    const F64 r = angle - turns * 0x1.921fb544p1 - turns * 0x1.0b4611a626331p-33;
    const F64 sine = r + r * (r * r) * horner(r * r, kSeries);
    return (F64)((U64)sine ^ ((U64)(nearest + 0x1.8p52) << 63));
  };
  F32 y = in_double(reduced, abs(x), rint((abs(x) + kShift) * kInversePi));
  if (kQuarterTurns == 0) y *= with_sign_of(splat(1), x);
  const I32 is_near = abs(x) <= kLargestAngle;
  if (!any(~is_near)) return y;
  return is_near ? y
                 : in_double([](F64 far) { return sine_of(split_angle(far, kQuarterTurns)); }, x);
}

}  // namespace fakelowp::FAKELOWP_ISA
