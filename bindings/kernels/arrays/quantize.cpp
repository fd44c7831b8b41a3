// The extremes of an array's blocks, and its elements under the blocks' scales.
#include "core/quantization.hpp"
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/formulas/functions.hpp"
#include "kernels/vector/elements.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kValuesPerTask = 1 << 17;

// Short blocks are too quickly done for the CPU's own prefetcher.
FAKELOWP_INLINE void prefetch_after(const void* at) {
  constexpr std::uintptr_t kBytesAhead = 2048;
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + kBytesAhead));
}

template <Element kElement>
__attribute__((noinline)) F32 load_part(const Stored<kElement>* from, Index count) {
  return load_elements<kElement>(from, 1, count);
}

template <class Body>
void with_float_element(Element element, Body body) {
  if (element == Element::float32) return body.template operator()<Element::float32>();
  if (element == Element::half) return body.template operator()<Element::half>();
  body.template operator()<Element::bfloat>();
}

// Extremes are found on the bits, where NaN needs no care. The largest as a signed integer is the
// highest value or a NaN, and the largest as an unsigned one is the lowest, if any is negative.
struct Extremes {
  I32 high{};
  U32 low{};

  FAKELOWP_INLINE void take(I32 highs, U32 lows) {
    high = at_least(high, highs);
    low = at_least(low, lows);
  }
  FAKELOWP_INLINE void take(F32 x) { take((I32)x, (U32)x); }
};

// Rounding is monotonic, so only the extremes need it.
FAKELOWP_INLINE void store_extremes(const ExtremaCall& call, const Narrower& read, Extremes found,
                                    Index first, Index count) {
  const F32 high = read((F32)found.high);
  const F32 low = read((F32)((I32)found.low & ((I32)found.low >> 31)));
  const I32 is_nan = (high != high) | (low != low);
  const auto put = [&](float* to, F32 y) {
    if (to) store_first(to + first, is_nan ? splat(kNaN) : y, count);
  };
  put(call.magnitude, at_least(high, abs(low)));
  put(call.low, low);
  put(call.high, high);
}

// Takes a vector's worth of blocks at a time, so that one transposition joins all their lanes.
template <Element kElement>
void find_extremes(const ExtremaCall& call, Index begin, Index end) {
  const BlockedArray x = call.x;
  const Narrower read(x.read);
  const Index pitch = x.count * x.width, whole = x.width / kLanes * kLanes;
  Index column = begin % x.count;
  const Stored<kElement>* block = static_cast<const Stored<kElement>*>(x.data) +
                                  begin / x.count * x.height * pitch + column * x.width;
  for (Index first = begin; first < end; first += kLanes) {
    F32 highs[kLanes], lows[kLanes];
    const Index count = std::min<Index>(kLanes, end - first);
    for (Index i = 0; i < count; ++i) {
      Extremes own;
      const Stored<kElement>* from = block;
      for (Index row = 0; row < x.height; ++row, from += pitch) {
        for (Index k = 0; k < whole; k += kLanes) {
          prefetch_after(from + k);
          own.take(load_whole<kElement>(from + k));
        }
        if (whole < x.width) [[unlikely]]
          own.take(load_part<kElement>(from + whole, x.width - whole));
      }
      highs[i] = (F32)own.high;
      lows[i] = (F32)own.low;
      block += x.width;
      if (++column == x.count) column = 0, block += (x.height - 1) * pitch;
    }
    for (Index i = count; i < kLanes; ++i) highs[i] = lows[i] = F32{};
    transpose(highs);
    transpose(lows);
    Extremes found;
    for (int i = 0; i < kLanes; ++i) found.take((I32)highs[i], (U32)lows[i]);
    store_extremes(call, read, found, first, count);
  }
}

// A rounder maps a scaled value and a zero point to an element.

// Adding and subtracting a power of two that is as coarse as the format rounds to nearest-even.
class NearestFloat {
 public:
  static bool takes(const Narrowing& to) {
    constexpr float kFarFromOverflow = 0x1p100f;
    return is_plain(to) && to.signed_zero && to.overflow == to.largest && to.mantissa_bits > 0 &&
           to.mantissa_bits < kMantissa - 1 && to.largest < kFarFromOverflow;
  }

  explicit NearestFloat(const Narrowing& to)
      : largest_(splat(to.largest)),
        smallest_normal_(splat(power_of_two<float>(to.min_exponent))),
        coarser_(splat<U32>((kMantissa - to.mantissa_bits) << kMantissa)) {}

  FAKELOWP_INLINE F32 operator()(F32 x, F32 zero) const {
    x += zero;
    const F32 magnitude = at_most(abs(x), largest_);
    const U32 power = (U32)at_least(magnitude, smallest_normal_) & (U32)splat(kInfinity);
    const F32 shift = (F32)(power + coarser_);
    return with_sign_of((magnitude + shift) - shift, x);
  }

 private:
  static constexpr int kMantissa = Traits<F32>::kMantissa;
  F32 largest_, smallest_normal_;
  U32 coarser_;
};

struct NearestInteger {
  float lowest, largest;
  FAKELOWP_INLINE F32 operator()(F32 x, F32 zero) const {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return clamp<F32>(_mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT) + zero, lowest, largest);
#else
    return clamp(rint(x) + zero, lowest, largest);
#endif
  }
};

class AnyRounder {
 public:
  explicit AnyRounder(const Quantizer& how)
      : how_(how), narrow_(how.element.value_or(how.scaled)) {}

  __attribute__((noinline)) F32 operator()(F32 x, F32 zero) const {
    return how_.element ? narrow_(x + zero) : clamp(whole(x) + zero, how_.lowest, how_.largest);
  }

 private:
  F32 whole(F32 x) const {
    using enum Rounding;
    if (how_.mode == toward_zero) return with_sign_of(floor(abs(x)), x);
    if (how_.mode == nearest_away) return round_away(x);
    if (how_.mode == up) return -floor(-x);
    return how_.mode == down ? floor(x) : rint(x);
  }

  Quantizer how_;
  Narrower narrow_;
};

// Whether it leaves every value of the element as it is.
bool keeps(const Narrowing& to, Element element) {
  if (is_float32(to)) return true;
  if (!is_plain(to) || to.overflow != kInfinity) return false;
  if (element == Element::half) return is_half(to);
  return element == Element::bfloat && to.mantissa_bits >= 7 && to.min_exponent == -126;
}

// The rows from `begin` to `end`, counted through all bands.
template <Element kElement, bool kNarrows, class Rounder>
void quantize_rows(const QuantizeCall& call, const Rounder round, Index begin, Index end) {
  const BlockedArray x = call.x;
  const Narrower read(x.read), scaled(call.how.scaled);
  const bool divides = call.how.divides, reads = !keeps(x.read, kElement);
  const float *const factors = call.factor, *const zeros = call.zero, *const scales = call.scale;
  // Adding -0 changes nothing. Adding +0 turns -0 into the one zero that integers have.
  const float no_zero = call.how.element ? -0.0f : 0.0f;
  const Index start = begin * x.count * x.width, whole = x.width / kLanes * kLanes;
  const Stored<kElement>* from = static_cast<const Stored<kElement>*>(x.data) + start;
  float* to = call.out + start;
  for (Index row = begin; row < end; ++row) {
    const Index first = row / x.height * x.count;
    for (Index block = first; block < first + x.count; ++block, from += x.width, to += x.width) {
      const F32 factor = splat(factors[block]), scale = splat(scales ? scales[block] : 1);
      const F32 zero = splat(zeros ? zeros[block] + no_zero : no_zero);
      const F32 taken_off = zeros && scales ? zero : F32{};
      const auto convert = [&](F32 y) __attribute__((always_inline)) {
        if (kNarrows && reads) y = read(y);
        y = divides ? y / factor : y * factor;
        if (kNarrows) y = scaled(y);
        return (round(y, zero) - taken_off) * scale;
      };
      for (Index k = 0; k < whole; k += kLanes) {
        prefetch_after(from + k);
        store(to + k, convert(load_whole<kElement>(from + k)));
      }
      if (const Index rest = x.width - whole) [[unlikely]]
        store_first(to + whole, convert(load_part<kElement>(from + whole, rest)), rest);
    }
  }
}

template <Element kElement>
void quantize_rows(const QuantizeCall& call, Index begin, Index end) {
  const Quantizer& how = call.how;
  const auto quickly = [&](auto round) {
    keeps(call.x.read, kElement) && is_float32(how.scaled)
        ? quantize_rows<kElement, false>(call, round, begin, end)
        : quantize_rows<kElement, true>(call, round, begin, end);
  };
  if (how.element && NearestFloat::takes(*how.element)) return quickly(NearestFloat(*how.element));
  if (!how.element && how.mode == Rounding::nearest_even)
    return quickly(NearestInteger{how.lowest, how.largest});
  quantize_rows<kElement, true>(call, AnyRounder(how), begin, end);
}

}  // namespace

void block_extrema(const ExtremaCall& call) {
  const BlockedArray& x = call.x;
  const Index grain =
      round_up(ceil_div(kValuesPerTask, std::max<Index>(x.height * x.width, 1)), kLanes);
  with_float_element(x.element, [&]<Element kElement>() {
    parallel_ranges(x.bands * x.count, grain,
                    [&](Index begin, Index end) { find_extremes<kElement>(call, begin, end); });
  });
}

void quantize(const QuantizeCall& call) {
  const BlockedArray& x = call.x;
  const Index grain = ceil_div(kValuesPerTask, std::max<Index>(x.count * x.width, 1));
  with_float_element(x.element, [&]<Element kElement>() {
    parallel_ranges(x.bands * x.height, grain,
                    [&](Index begin, Index end) { quantize_rows<kElement>(call, begin, end); });
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
