// Rounding of vectors into a narrower format.
#pragma once

#include "core/arithmetic.hpp"
#include "kernels/vector/simd.hpp"

namespace fakelowp::FAKELOWP_ISA {

template <class T>
constexpr T power_of_two(int exponent) {
  return static_cast<T>(std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52));
}

// Any mode, from float or double, on the bits alone. `random` holds 32 random bits per lane.
template <Rounding kMode, class V>
FAKELOWP_INLINE V round_bits(V x, const Narrowing& to,
                             typename Traits<V>::Bits random = typename Traits<V>::Bits{}) {
  using T = Traits<V>;
  using Ints = typename T::Ints;
  using Bits = typename T::Bits;
  const Ints magnitude = (Ints)abs(x), one = splat<Ints>(1), negative = (Ints)x < 0;
  const Ints exponent = at_least(magnitude >> T::kMantissa, one);
  const Ints significand = magnitude - ((exponent - 1) << T::kMantissa);
  const Ints dropped =
      T::kMantissa - to.mantissa_bits + at_least(to.min_exponent + T::kBias - exponent, Ints{});
  const Ints shift = at_most(dropped, splat<Ints>(T::kMantissa + 2));
  const Ints step = one << shift, rest = significand & (step - 1);
  const Ints parity = (significand >> shift) & 1;

  Ints away{}, may_overflow = ~Ints{};
  if constexpr (kMode == Rounding::nearest_even) {
    away = 2 * rest + parity > step;
  } else if constexpr (kMode == Rounding::nearest_away) {
    away = 2 * rest >= step;
  } else if constexpr (kMode == Rounding::stochastic) {
    const Ints last = splat<Ints>(T::kWidth - 1);
    const Bits fraction = ((Bits)rest << (Bits)at_least(32 - dropped, Ints{}) % T::kWidth) >>
                          (Bits)at_most(at_least(dropped - 32, Ints{}), last);
    away = fraction > (random ^ 0xFFFFFFFFu);
  } else if constexpr (kMode == Rounding::up || kMode == Rounding::down) {
    may_overflow = kMode == Rounding::up ? ~negative : negative;
    away = may_overflow & (rest != 0);
  } else {
    may_overflow = Ints{};
    if constexpr (kMode == Rounding::odd) away = (rest != 0) & (parity == 0);
  }

  const V smallest = splat<V>(power_of_two<double>(to.min_exponent - to.mantissa_bits));
  const V largest = splat<V>(to.largest);
  V rounded = dropped > T::kMantissa ? (V)(away & (Ints)smallest)
                                     : (V)((Bits)(magnitude - rest) + (Bits)(away & step));
  may_overflow |= abs(x) == kInfinity;
  rounded = rounded > largest ? (may_overflow ? splat<V>(to.overflow) : largest) : rounded;
  rounded = x == x ? with_sign_of(rounded, x) : x;
  if (to.flush != Flush::none) {
    const V zero = to.flush == Flush::positive ? V{} : with_sign_of(V{}, x);
    rounded = abs(rounded) < splat<V>(power_of_two<double>(to.min_exponent)) ? zero : rounded;
  }
  return to.signed_zero ? rounded : rounded + 0;
}

// In the narrowing's own mode, which is not the stochastic one.
template <class V>
__attribute__((noinline)) V round_in_its_mode(V x, const Narrowing& to) {
  using enum Rounding;
  if (to.mode == toward_zero) return round_bits<toward_zero>(x, to);
  if (to.mode == nearest_away) return round_bits<nearest_away>(x, to);
  if (to.mode == up) return round_bits<up>(x, to);
  if (to.mode == down) return round_bits<down>(x, to);
  return to.mode == odd ? round_bits<odd>(x, to) : round_bits<nearest_even>(x, to);
}

constexpr bool is_half(const Narrowing& n) {
  return n.mantissa_bits == 10 && n.min_exponent == -14 && n.largest == 65504 && n.signed_zero &&
         is_plain(n);
}

// Rounding of floats, by the cheapest route that the format and the mode allow.
class Narrower {
 public:
  explicit Narrower(const Narrowing& to)
      : route_(choose_route(to)),
        dropped_(23 - to.mantissa_bits),
        parity_mask_(dropped_ > 0),
        below_half_(dropped_ ? (1u << (dropped_ - 1)) - 1 : 0),
        kept_mask_(~0u << dropped_),
        smallest_normal_(power_of_two<float>(to.min_exponent)),
        subnormal_magic_(power_of_two<float>(to.min_exponent + dropped_)),
        largest_(to.largest),
        overflow_(to.overflow),
        zero_(to.signed_zero ? -0.0f : 0.0f),
        to_(to) {}

  const Narrowing& narrowing() const { return to_; }

  // Calls body(narrow), where `narrow` is this rounding with its route fixed at compile time.
  template <class Body>
  FAKELOWP_INLINE void specialise(Body body) const {
    switch (route_) {
      case Route::none:
        return body([](F32 x) { return x; });
      case Route::half:
        return body([](F32 x) { return through_half(x); });
      case Route::clamped_half:
        return body([](F32 x) { return clamped_half(x); });
      case Route::same_range:
        return body([self = *this](F32 x) { return self.same_range(x); });
      case Route::general:
        return body([self = *this](F32 x) { return self.general(x); });
    }
  }

  // The routes that models mostly take. More code is compiled for these alone.
  bool is_quick() const {
    return route_ == Route::none || route_ == Route::half || route_ == Route::same_range;
  }

  template <class Body>
  FAKELOWP_INLINE void specialise_quick(Body body) const {
    if (route_ == Route::half) return body([](F32 x) { return through_half(x); });
    if (route_ == Route::none) return body([](F32 x) { return x; });
    body([self = *this](F32 x) { return self.same_range(x); });
  }

  // Whether it leaves every fp16 value as it is.
  bool keeps_halves() const { return route_ == Route::half || route_ == Route::none; }

  FAKELOWP_INLINE F32 operator()(F32 x) const {
    if (route_ == Route::half) return through_half(x);
    if (route_ == Route::none) return x;
    if (route_ == Route::same_range) return same_range(x);
    return route_ == Route::clamped_half ? clamped_half(x) : general(x);
  }

  float operator()(float x) const { return (*this)(splat(x))[0]; }

 private:
  enum class Route { none, half, clamped_half, same_range, general };

  static Route choose_route(const Narrowing& to) {
    const bool to_infinity = to.overflow == kInfinity;
    if (!is_plain(to)) return Route::general;
    if (is_float32(to)) return Route::none;
    if (kConvertsHalves && is_half(to) && to_infinity) return Route::half;
    if (kConvertsHalves && is_half(to) && to.overflow == to.largest) return Route::clamped_half;
    return to.min_exponent == -126 && to.largest > 0x1p127f && to_infinity ? Route::same_range
                                                                           : Route::general;
  }

  static FAKELOWP_INLINE F32 clamped_half(F32 x) { return through_half(clamp(x, -65504, 65504)); }

  // A carry out of the mantissa raises the exponent, as far as infinity.
  FAKELOWP_INLINE F32 drop_bits(F32 x) const {
    const U32 bits = (U32)x;
    return (F32)((bits + below_half_ + ((bits >> dropped_) & parity_mask_)) & kept_mask_);
  }

  FAKELOWP_INLINE F32 same_range(F32 x) const { return x == x ? drop_bits(x) : splat(kNaN); }

  FAKELOWP_INLINE F32 general(F32 x) const {
    if (!is_plain(to_)) [[unlikely]]
      return round_in_its_mode(x, Narrowing(to_));
    const F32 magnitude = abs(x);
    F32 rounded = magnitude >= smallest_normal_ ? drop_bits(magnitude)
                                                : (magnitude + subnormal_magic_) - subnormal_magic_;
    rounded = rounded > largest_ ? splat(overflow_) : rounded;
    return with_sign_of(rounded, x) + zero_;
  }

  Route route_;
  int dropped_;
  std::uint32_t parity_mask_, below_half_, kept_mask_;
  float smallest_normal_, subnormal_magic_, largest_, overflow_;
  float zero_;  // Adding +0 turns -0 into +0; adding -0 changes nothing.
  Narrowing to_;
};

// +0 for NaN and for magnitudes below `threshold`.
template <class V>
FAKELOWP_INLINE V flush(V x, typename Traits<V>::Scalar threshold) {
  return abs(x) >= threshold ? x : V{};
}

}  // namespace fakelowp::FAKELOWP_ISA
