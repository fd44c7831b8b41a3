// MUFU, NVIDIA's special-function unit. kernels/reference/formulas/mufu.py defines it.
//
// The unit's sum has 40 bits, and two things keep it in 32-bit lanes. It is carried as a quotient
// and a remainder by 2^12, of which most functions need only the quotient. And of the squarer's 17
// partial products only seven are really truncated, and those are small enough to go two to a lane.
#include "kernels/formulas/passes.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

using Rows = const MufuRow*;

constexpr int kMantissaBits = 23, kFraction = (1 << kMantissaBits) - 1, kBias = 127;
constexpr int kLowBits = 12, kLow = (1 << kLowBits) - 1;
constexpr float kSmallestNormal = 0x1p-126f;

// The sum is (c0 << shift) + linear * c1 * k + square * c2 * sq(k) + bias, in units of 2^-scale.
struct Quadratic {
  int offset_bits, shift, linear, square, bias, scale;
};
constexpr Quadratic kEx2{17, 13, 1, 1, 0x37E2, 38}, kRcp{16, 13, -1, 1, 0x67E7, 39},
    kRsq{17, 14, -1, 4, 0xFFFF, 40}, kSqrt{17, 15, 1, -2, 0xFFFF, 40},
    kLg2{17, 12, 1, -2, 0x4345, 38}, kSin{17, 12, 1, -1, 0, 37};

// With k = 2^9 high + low, the squarer keeps all of high * high and none of low * low. Of
// high * low it keeps what bits 2 to 8 of low each give above 2^9.
FAKELOWP_INLINE I32 truncated_square(I32 k) {
  const I32 high = k >> 9, a = k >> 10, b = (k >> 2) & 127;
  const U16 both_a = (U16)(a | a << 16), both_b = (U16)(b | b << 16);
  U16 cross{};
#pragma GCC unroll 4
  for (int bit = 0; bit < 4; ++bit)
    cross += both_a * (both_b & (U16)splat<I32>(0x100001 << bit)) >> 6;
  const I32 square = (I32)((U16)high * (U16)high);
  return (square >> 1) + ((I32)cross & 0xFFFF) + ((I32)cross >> 16);
}

struct Sum {
  I32 high, low;  // The quotient and the remainder by 2^kLowBits.
};

template <Quadratic kOf>
FAKELOWP_INLINE Sum sum_at(Rows rows, I32 position) {
  // Loads by indices in memory are quicker than a gather instruction.
  std::int32_t numbers[kLanes];
  store(numbers, position >> kOf.offset_bits);
  asm("" : "+m"(numbers));
  const auto half_of_the_rows = [&]<int... i>(int first, std::integer_sequence<int, i...>) {
    return (F32)F64{load<double>(rows + numbers[first + i])...};
  };
  constexpr auto kHalf = std::make_integer_sequence<int, kLanes / 2>();
  const F32 lower = half_of_the_rows(0, kHalf), upper = half_of_the_rows(kLanes / 2, kHalf);
  const I32 c0 = (I32)every_other<0>(lower, upper), slopes = (I32)every_other<1>(lower, upper);
  const I32 c1 = slopes & ((1 << MufuRow::kLinearBits) - 1), c2 = slopes >> MufuRow::kLinearBits;

  const I32 k = position & ((1 << kOf.offset_bits) - 1);
  const I32 square = c2 * truncated_square(k << (17 - kOf.offset_bits));
  const I32 low = kOf.linear * (c1 * (k & kLow)) + kOf.square * square + kOf.bias;
  const I32 high = (c0 << (kOf.shift - kLowBits)) + kOf.linear * (c1 * (k >> kLowBits));
  return {high + (low >> kLowBits), low & kLow};
}

// The sum times 2^exponent, truncated. Its quotient has more than 24 bits.
template <Quadratic kOf>
FAKELOWP_INLINE F32 pack(I32 high, I32 exponent) {
  const F32 nearest = to_float(high);
  const I32 truncated = (I32)nearest + (to_int(nearest) > high);
  const I32 field = (truncated >> kMantissaBits) + exponent + (kLowBits - kOf.scale);
  const F32 y = (F32)((U32)field << kMantissaBits | (U32)(truncated & kFraction));
  return field > 2 * kBias ? splat(kInfinity) : (F32)((I32)y & (field > 0));
}

// 2^20 upper + lower, truncated, where a sum may be of any size. Neither is negative.
FAKELOWP_INLINE F32 pack_parts(I32 upper, I32 lower) {
  const F32 a = to_float(upper) * 0x1p20f, b = to_float(lower), nearest = a + b;
  return (F32)((I32)nearest + (nearest - a > b));
}

FAKELOWP_INLINE F32 nan_where(I32 mask, F32 y) { return mask ? (F32)splat<I32>(0x7FFFFFFF) : y; }
FAKELOWP_INLINE I32 is_zero(F32 x) { return abs(x) < kSmallestNormal; }
FAKELOWP_INLINE I32 is_negative_or_nan(F32 x) { return ~(x > -kSmallestNormal); }
FAKELOWP_INLINE I32 exponent_of(F32 x) { return ((I32)abs(x) >> kMantissaBits) - kBias; }

// A root's rows span two binades, the even exponent's first.
FAKELOWP_INLINE I32 root_position(F32 x) {
  return ((I32)x ^ 1 << kMantissaBits) & (2 * kFraction + 1);
}

F32 ex2(Rows rows, F32 x) {
  const F32 limit = splat(255);  // A NaN becomes this too.
  const I32 fixed = to_int(at_most(limit, abs(x)) * 0x1p23f);
  // The ones' complement, except of a whole number.
  const I32 with_sign = x < 0 ? ~fixed - ((fixed & kFraction) == 0) : fixed;
  const I32 high = sum_at<kEx2>(rows, with_sign & kFraction).high;
  return nan_where(x != x, pack<kEx2>(high, with_sign >> kMantissaBits));
}

F32 rcp(Rows rows, F32 x) {
  const F32 y = pack<kRcp>(sum_at<kRcp>(rows, (I32)x & kFraction).high, -exponent_of(x));
  return nan_where(x != x, with_sign_of(is_zero(x) ? splat(kInfinity) : y, x));
}

F32 rsq(Rows rows, F32 x) {
  const I32 position = root_position(x), one = splat<I32>(1 << (kRsq.scale - kLowBits));
  const I32 high = position == 0 ? one : sum_at<kRsq>(rows, position).high;
  const F32 y = x == kInfinity ? F32{} : pack<kRsq>(high, -(exponent_of(x) >> 1));
  return nan_where(is_negative_or_nan(x), is_zero(x) ? with_sign_of(splat(kInfinity), x) : y);
}

F32 root(Rows rows, F32 x) {
  const I32 high = sum_at<kSqrt>(rows, root_position(x)).high;
  const F32 y = x == kInfinity ? x : pack<kSqrt>(high, exponent_of(x) >> 1);
  return nan_where(is_negative_or_nan(x), is_zero(x) ? with_sign_of(F32{}, x) : y);
}

F32 lg2(Rows rows, F32 x) {
  // The sum loses two bits, and the exponent goes above the 36 that are left.
  const Sum sum = sum_at<kLg2>(rows, (I32)x & kFraction);
  const I32 upper = (sum.high >> 10) + exponent_of(x) * (1 << 16);
  const I32 lower = (sum.high & 1023) << 10 | sum.low >> 2, negative = upper >> 31;
  const F32 magnitude = pack_parts(upper ^ negative, (lower ^ negative) & 0xFFFFF) * 0x1p-36f;
  F32 y = x == 1 ? F32{} : with_sign_of(magnitude, (F32)negative);
  y = x == kInfinity ? x : y;
  return nan_where(is_negative_or_nan(x), is_zero(x) ? splat(-kInfinity) : y);
}

template <bool kIsCosine>
F32 sine(Rows rows, F32 x) {
  // From 2^23 on, every number is whole. A NaN becomes that too.
  const F32 turns = at_most(splat(0x1p23f), abs(x));
  const I32 fixed = to_int((turns - to_float(to_int(turns))) * 0x1p25f);
  const I32 quadrant = (fixed >> kMantissaBits) + int{kIsCosine};
  const Sum sum = sum_at<kSin>(rows, (fixed ^ -(quadrant & 1)) & kFraction);
  const F32 y = pack_parts(sum.high >> 8, (sum.high & 255) << kLowBits | sum.low) * 0x1p-37f;
  const U32 sign = (U32)quadrant << 30 ^ (kIsCosine ? U32{} : (U32)x);
  return nan_where(~(abs(x) < kInfinity), with_sign_of(sum.high < 0 ? F32{} : y, (F32)sign));
}

template <F32 (*kFunction)(Rows, F32)>
__attribute__((flatten)) void run(const Pass& pass, const Piece& piece) {
  const Place operand = piece.places[pass.operands[0]], result = piece.places[pass.result];
  const Rows rows = pass.mufu_rows;
  const Index columns = piece.columns;
  for (Index i = 0; i < piece.rows; ++i) {
    const float* const x = operand.at(i, piece.column);
    float* const out = result.at(i, piece.column);
    for (Index j = 0; j < columns; j += kLanes) {
      const F32 y = kFunction(rows, load_first(x + j, columns - j));
      store_first(out + j, y, result.is_padded ? kLanes : columns - j);
    }
  }
}

}  // namespace

Pass::Run mufu_pass(Mufu op) {
  // clang-format off
  switch (op) {
    case Mufu::ex2:  return run<ex2>;
    case Mufu::rcp:  return run<rcp>;
    case Mufu::rsq:  return run<rsq>;
    case Mufu::sqrt: return run<root>;
    case Mufu::lg2:  return run<lg2>;
    case Mufu::sin:  return run<sine<false>>;
    case Mufu::cos:  break;
  }
  // clang-format on
  return run<sine<true>>;
}

}  // namespace fakelowp::FAKELOWP_ISA
