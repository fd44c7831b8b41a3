// Sums of table rows. Each column is a lane, and takes its bag's rows in the order listed.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/nnpi.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

using enum Pooling;

constexpr Index kGrain = 1 << 15;
constexpr Index kRowsAhead = 16;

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
    const Index columns = call_.columns, begin = call_.offsets[bag], end = call_.offsets[bag + 1];
    const bool two_sums = kPooling == nnpi && columns <= 96 && columns * kBits % 16 == 0;
    float* const out = call_.out + bag * columns;
    std::fill_n(out, columns, 0.0f);
    if (kPooling == nnpi) std::fill_n(odd_sums, columns, 0.0f);

    for (Index first = begin; first < end; first += kLanes) {
      const Index rows = std::min<Index>(kLanes, end - first);
      const Factors factors = factors_of(first, rows);
      for (Index r = 0; r < rows; ++r) {
        prefetch(first + r + kRowsAhead);
        const Factors own{splat(factors.weight[r]), splat(factors.scale[r]),
                          splat(factors.bias[r])};
        const std::uint8_t* const entries = row(first + r);
        float* const sums = two_sums && r % 2 ? odd_sums : out;
        Index i = 0;
        for (; i + kLanes <= columns; i += kLanes) {
          store(sums + i, step(load(sums + i), load_entries<kBits>(entries, i, kLanes), own));
        }
        if (const Index left = columns - i) {
          store_first(sums + i,
                      step(load_first(sums + i, left), load_entries<kBits>(entries, i, left), own),
                      left);
        }
      }
    }
    for (Index i = 0; i < columns; i += kLanes) {
      F32 sums = load_first(out + i, columns - i);
      if (kPooling == nnpi) sums = round_(sums + load_first(odd_sums + i, columns - i));
      if (kPooling == fp32_sum && !kQuantized) sums = round_(sums);
      if (kPooling == float32) sums += 0;
      store_first(out + i, sums, columns - i);
    }
  }

 private:
  static constexpr bool kQuantized = kBits <= 8;

  const std::uint8_t* row(Index position) const {
    return call_.table + call_.indices[position] * call_.row_bytes;
  }

  void prefetch(Index position) const {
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
        f.bias = kPooling == nnpi ? f.bias : round_(f.bias * f.weight);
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
    } else if constexpr (kPooling == nnpi) {
      const F32 quick = mac_in_range(f.scale, entries, mac_in_range(f.bias, f.weight, sums));
      if (!any(~(abs(quick) < kInfinity))) return quick + 0;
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
         pool_if_defined<8, float32, table_only, fp32_sum, fp16_sum, fp16_sum_inverse_scale, nnpi>(
             call) ||
         pool_if_defined<4, float32, table_only, nnpi>(call);
}

}  // namespace fakelowp::FAKELOWP_ISA
