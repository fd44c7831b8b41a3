// The unit that sums products of small integers exactly.
#pragma once

#include "core/kernels.hpp"
#include "kernels/vector/simd.hpp"

namespace fakelowp::FAKELOWP_ISA {

constexpr float kLargestSmallInteger = 255;
// Adding it rounds a small value to an integer, which the sum's low bits then hold.
constexpr float kIntegerShift = 0x1.8p23f;

FAKELOWP_INLINE I32 is_small_integer(F32 x) {
  const F32 magnitude = abs(x);
  return (at_most(magnitude, splat(kLargestSmallInteger)) + kIntegerShift) - kIntegerShift ==
         magnitude;
}

inline bool is_integer_sum(const DotCall& call) {
  const MatrixUnit* const unit = std::get_if<MatrixUnit>(&call.unit);
  return unit && unit->family == Family::integer;
}

void integer_sum_dot(const DotCall& call);

}  // namespace fakelowp::FAKELOWP_ISA
