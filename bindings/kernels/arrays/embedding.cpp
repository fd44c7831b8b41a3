// Sums of table rows. Each column is a lane, and takes its bag's rows in the order listed.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/vector/fused.hpp"
#include "kernels/vector/half_bits.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

using enum Pooling;

constexpr Index kGrain = 1 << 15;
constexpr Index kRowsAhead = 16;

constexpr Index kRowsAtOnce = 64;  // So many rows share one change of the floating-point state.
constexpr int kVectorsAtOnce = 4;  // A multiply-add to fp16 is a long chain; these run abreast.

// To fp16, with overflow limited to `limit`, which is 65504 or infinity.
struct Clamped {
  float limit;
  FAKELOWP_INLINE F32 operator()(F32 x) const { return half(clamp(x, -limit, limit)); }
  FAKELOWP_INLINE float operator()(float x) const { return (*this)(splat(x))[0]; }
};

// A multiply-add to fp16's precision that never overflows and never gives -0. Adding and removing
// a number 2^42 times as large leaves 11 bits; the upper limit keeps that number finite.
FAKELOWP_INLINE F32 mac(F32 a, F32 b, F32 c) {
  const auto narrow = [](F64 x) {
    const F64 magic = clamp(binade(x), 0x1p-14, 0x1p900) * 0x1.8p42;
    return (x + magic) - magic;
  };
  return to_float(each(narrow, widen(a) * widen(b) + widen(c)));
}

// The same in the state kQuickState, except that it may give -0, and infinity beyond fp16's range.
FAKELOWP_INLINE F32 quick_mac(F32 a, F32 b, F32 c) {
#if defined(__AVX2__)
  return through_half(quick_fma_to_odd(a, b, c));
#else
  return mac(a, b, c);
#endif
}

// The factors of the rows of a bag, worked out a vector of rows at a time.
struct Factors {
  F32 weight;
  F32 scale;
  F32 bias;
};

template <int kBits>
FAKELOWP_INLINE F32 load_entries(const std::uint8_t* row, Index column, Index count) {
  const std::uint8_t* from = row + column * kBits / 8;
  std::uint8_t padded[kLanes * kBits / 8] = {};
  if (count < kLanes)
    from = static_cast<std::uint8_t*>(std::memcpy(padded, from, count * kBits / 8));
  if constexpr (kBits == 32) {
    return load(from);
  } else if constexpr (kBits == 16) {
    return from_half_bits(load_extended<std::uint16_t>(from));
  } else if constexpr (kBits == 8) {
    return to_float(load_extended<std::uint8_t>(from));
  } else {
    std::uint8_t bytes[kLanes] = {};
    std::memcpy(bytes, from, kLanes / 2);
    const I32 codes = load_extended<std::uint8_t>(bytes);
    return to_float((I32)interleave<0>((F32)(codes & 15), (F32)(codes >> 4)));
  }
}

template <int kBits, Pooling kPooling>
class Bags {
 public:
  explicit Bags(const EmbeddingCall& call)
      : call_(call), round_{call.read.overflow}, read_(call.read) {}

  void pool(Index bag, float* odd_sums) const {
    const Index columns = call_.columns;
    float* const out = call_.out + bag * columns;
    if constexpr (kPooling == fused) {
      // An overflow leaves a sum infinite or NaN for good, so one look at the end finds it.
      add_rows<true>(bag, out, odd_sums);
      if (!are_finite(out) || !are_finite(odd_sums)) add_rows<false>(bag, out, odd_sums);
    } else {
      add_rows<false>(bag, out, odd_sums);
    }
    for (Index i = 0; i < columns; i += kLanes) {
      F32 sums = load_first(out + i, columns - i);
      if (kPooling == fused) sums = round_(sums + load_first(odd_sums + i, columns - i) + 0);
      if (kPooling == fp32_sum && !kQuantized) sums = round_(sums);
      if (kPooling == float32) sums += 0;
      store_first(out + i, sums, columns - i);
    }
  }

 private:
  static constexpr bool kQuantized = kBits <= 8;

  template <bool kQuick>
  void add_rows(Index bag, float* sums, float* odd_sums) const {
    const Index columns = call_.columns, begin = call_.offsets[bag], end = call_.offsets[bag + 1];
    const bool two_sums = kPooling == fused && columns <= 96 && columns * kBits % 16 == 0;
    std::fill_n(sums, columns, 0.0f);
    if (kPooling == fused) std::fill_n(odd_sums, columns, 0.0f);

    constexpr Index kRows = kQuick ? kRowsAtOnce : kLanes;
    for (Index first = begin; first < end; first += kRows) {
      const Index rows = std::min(kRows, end - first);
      Factors factors[kRows / kLanes];
      for (Index r = 0; r < rows; r += kLanes)
        factors[r / kLanes] = factors_of(first + r, std::min<Index>(kLanes, rows - r));
      const auto add_all = [&]() __attribute__((always_inline)) {
        for (Index r = 0; r < rows; ++r) {
          prefetch(first + r + (kQuick ? kRowsAtOnce : kRowsAhead));
          const Factors& f = factors[r / kLanes];
          const Index i = r % kLanes;
          add_row<kQuick>(two_sums && r % 2 ? odd_sums : sums, row(first + r),
                          {splat(f.weight[i]), splat(f.scale[i]), splat(f.bias[i])});
        }
      };
      kQuick ? in_float_state(kQuickState, add_all) : add_all();
    }
  }

  template <bool kQuick>
  FAKELOWP_INLINE void add_row(float* sums, const std::uint8_t* entries, const Factors f) const {
    const Index columns = call_.columns;
    const auto next = [&](F32 sum, F32 entry) __attribute__((always_inline)) {
      if constexpr (kQuick) return quick_mac(f.scale, entry, quick_mac(f.bias, f.weight, sum));
      return step(sum, entry, f);
    };
    Index i = 0;
    for (; kQuick && i + kVectorsAtOnce * kLanes <= columns; i += kVectorsAtOnce * kLanes) {
      F32 biased[kVectorsAtOnce];
#pragma GCC unroll 4
      for (int j = 0; j < kVectorsAtOnce; ++j) {
        biased[j] = quick_mac(f.bias, f.weight, load(sums + i + j * kLanes));
        keep_in_order(biased[j]);
      }
#pragma GCC unroll 4
      for (int j = 0; j < kVectorsAtOnce; ++j) {
        const F32 entry = load_entries<kBits>(entries, i + j * kLanes, kLanes);
        store(sums + i + j * kLanes, quick_mac(f.scale, entry, biased[j]));
      }
    }
    for (; i + kLanes <= columns; i += kLanes)
      store(sums + i, next(load(sums + i), load_entries<kBits>(entries, i, kLanes)));
    if (const Index left = columns - i) {
      store_first(sums + i, next(load_first(sums + i, left), load_entries<kBits>(entries, i, left)),
                  left);
    }
  }

  bool are_finite(const float* sums) const {
    I32 found{};
    for (Index i = 0; i < call_.columns; i += kLanes)
      found |= ~(abs(load_first(sums + i, call_.columns - i)) < kInfinity);
    return !any(found);
  }

  const std::uint8_t* row(Index position) const {
    return call_.table + call_.indices[position] * call_.row_bytes;
  }

  // Unless this is inlined early, GCC finds that it has no effect, and drops the call.
  FAKELOWP_INLINE void prefetch(Index position) const {
    if (position >= call_.offsets[call_.bags]) return;
    for (Index i = 0; i < std::min<Index>(call_.row_bytes, 256); i += 64)
      __builtin_prefetch(row(position) + i);
    __builtin_prefetch(row(position) + call_.row_bytes - 1);
  }

  // The scale (0) or the bias (1) that ends each row.
  F32 trailers(Index first, Index rows, int which) const {
    using Stored = std::conditional_t<kBits == 8, std::int32_t, std::uint16_t>;
    Stored lanes[kLanes] = {};
    for (Index r = 0; r < rows; ++r) {
      std::memcpy(lanes + r, row(first + r) + call_.row_bytes - (2 - which) * sizeof(Stored),
                  sizeof(Stored));
    }
    if constexpr (kBits == 8) {
      return load(lanes);
    } else {
      return from_half_bits(load_extended<Stored>(lanes));
    }
  }

  Factors factors_of(Index first, Index rows) const {
    Factors f{call_.weights ? load_first(call_.weights + first, rows) : splat(1), {}, {}};
    if (kPooling != table_only) f.weight = read_(f.weight);
    if constexpr (kQuantized) {
      f.scale = trailers(first, rows, 0);
      f.bias = trailers(first, rows, 1);
      if (kPooling == fp16_sum_inverse_scale) {
        f.scale = abs(f.scale) < 1e-8f ? (f.scale < 0 ? splat(-1e-8f) : splat(1e-8f)) : f.scale;
        f.bias = f.bias / f.scale * f.scale;
      }
      if (kPooling != float32 && kPooling != table_only) {
        f.scale = round_((kBits == 8 ? round_(f.scale) : f.scale) * f.weight);
        f.bias = kBits == 8 ? round_(f.bias) : f.bias;
        f.bias = kPooling == fused ? f.bias : round_(f.bias * f.weight);
      }
    }
    return f;
  }

  FAKELOWP_INLINE F32 flushed(F32 x) const {
    return call_.flush_subnormals ? (abs(x) < 0x1p-14f ? F32{} : x) : x;
  }

  FAKELOWP_INLINE F32 step(F32 sums, F32 entries, const Factors& f) const {
    if constexpr (!kQuantized) {
      if (kBits == 32 || kPooling == float32) entries = read_(entries);
      if (kBits == 32 && kPooling == table_only) entries = flushed(entries);
      return kPooling == fp16_sum ? round_(sums + round_(f.weight * entries))
                                  : sums + f.weight * entries;
    } else if constexpr (kPooling == float32) {
      return fma(f.weight, fma(f.scale, entries, f.bias), sums);
    } else if constexpr (kPooling == table_only) {
      return fma(f.weight, flushed(round_(f.scale * entries + f.bias)), sums);
    } else if constexpr (kPooling == fp32_sum) {
      return (sums + f.scale * entries) + f.bias;
    } else if constexpr (kPooling == fused) {
      return mac(f.scale, entries, mac(f.bias, f.weight, sums));
    } else {
      return round_(sums + round_(round_(f.scale * entries) + f.bias));
    }
  }

  const EmbeddingCall call_;
  const Clamped round_;
  const Narrower read_;
};

template <int kBits, Pooling kPooling>
void pool_all(const EmbeddingCall& call) {
  const Index work = (call.offsets[call.bags] + call.bags) * call.columns;
  parallel_ranges(call.bags, ceil_div(call.bags + 1, work / kGrain + 1),
                  [&](Index begin, Index end) {
                    const Bags<kBits, kPooling> bags(call);
                    const Scratch odd_sums(sizeof(float) * call.columns);
                    for (Index bag = begin; bag < end; ++bag) bags.pool(bag, odd_sums.as<float>());
                  });
}

template <int kBits, Pooling... kPoolings>
bool pool_if_defined(const EmbeddingCall& call) {
  return call.bits == kBits &&
         ((call.pooling == kPoolings && (pool_all<kBits, kPoolings>(call), true)) || ...);
}

}  // namespace

bool pool_rows(const EmbeddingCall& call) {
  return pool_if_defined<32, float32, table_only, fp32_sum, fp16_sum>(call) ||
         pool_if_defined<16, float32, table_only, fp32_sum, fp16_sum>(call) ||
         pool_if_defined<8, float32, table_only, fp32_sum, fp16_sum, fp16_sum_inverse_scale, fused>(
             call) ||
         pool_if_defined<4, float32, table_only, fused>(call);
}

}  // namespace fakelowp::FAKELOWP_ISA
