// NNPI's layer normalisation, whose sums run in 32 lanes of its own.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/nnpi.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 15;
constexpr int kDeviceLanes = 32, kVectors = kDeviceLanes / kLanes;

// The arithmetic for rows that stay within fp16's range. Others come out with an infinity or NaN.
struct InRange {
  explicit InRange(const LayerNormCall&) {}
  FAKELOWP_INLINE F32 round(F32 x) const { return half(x); }
  static FAKELOWP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return mac_in_range(a, b, c); }
};

struct AnyRange {
  explicit AnyRange(const LayerNormCall& call) : round{call.limit} {}
  Clamped round;
  static FAKELOWP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return mac(a, b, c); }
};

// Every step is one long chain of conversions, so several vectors go through each side by side.
template <int kCount, class Step>
FAKELOWP_INLINE void unrolled(Step step) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) step(i);
}

FAKELOWP_INLINE F32 fold_neighbours(const F32* sums, Clamped round) {
  F32 pairs[kVectors + 1] = {};
  std::copy_n(sums, kVectors, pairs);
  for (int count = kDeviceLanes; count > 1; count /= 2) {
    for (int i = 0; i * 2 * kLanes < count; ++i) {
      pairs[i] = round(every_other<0>(pairs[2 * i], pairs[2 * i + 1]) +
                       every_other<1>(pairs[2 * i], pairs[2 * i + 1]));
    }
  }
  return splat(pairs[0][0]);
}

// Returns whether every value on the way was finite.
template <class Range, int kRows>
bool normalize_rows(const LayerNormCall& call, Index first_row) {
  constexpr int kCount = kRows * kVectors;
  const Index length = call.length;
  const float *const x = call.x + first_row * length, *const gamma = call.gamma,
                     *const beta = call.beta;
  float* const y = call.y + first_row * length;
  const Range range(call);
  const Clamped round{call.limit};
  const F32 share = round(splat(static_cast<float>(1.0 / length)));

  // Vector i is the part i % kVectors of the 32 elements from `first` on, in row i / kVectors.
  const auto get = [=](const float* from, Index row_stride, Index first, Index count, int i) {
    const Index skipped = i % kVectors * kLanes;
    return count <= skipped
               ? F32{}
               : load_first(from + i / kVectors * row_stride + first + skipped, count - skipped);
  };
  const auto put = [=](Index first, Index count, int i, F32 v) {
    const Index skipped = i % kVectors * kLanes;
    if (count > skipped)
      store_first(y + i / kVectors * length + first + skipped, v, count - skipped);
  };
  const auto along_rows = [=](auto visit) __attribute__((always_inline)) {
    Index first = 0;
    for (; first + kDeviceLanes <= length; first += kDeviceLanes) visit(first, kDeviceLanes);
    if (first < length) visit(first, length - first);
  };

  // A padding lane adds +0, which changes no sum.
  F32 sums[kCount] = {}, squares[kCount] = {}, v[kCount], parts[kCount];
  along_rows([&](Index first, Index count) __attribute__((always_inline)) {
    unrolled<kCount>([&](int i) { v[i] = range.round(get(x, length, first, count, i)); });
    unrolled<kCount>([&](int i) { parts[i] = range.round(v[i] * share); });
    unrolled<kCount>([&](int i) { sums[i] = Range::multiply_add(v[i], share, sums[i]); });
    unrolled<kCount>([&](int i) { squares[i] = Range::multiply_add(v[i], parts[i], squares[i]); });
    unrolled<kCount>([&](int i) { put(first, count, i, v[i]); });
  });

  F32 witness{};  // Becomes NaN with the first value that is not finite.
  unrolled<kCount>([&](int i) { witness += (sums[i] + squares[i]) * 0; });
  F32 means[kRows], inverses[kRows];
  unrolled<kRows>([&](int row) {
    const F32 mean = fold_neighbours(sums + row * kVectors, round) + 0;
    const F32 variance =
        at_least(mac(mean, -mean, fold_neighbours(squares + row * kVectors, round)), F32{});
    const F32 deviation = round(sqrt(at_least(round(variance + round(call.epsilon)), F32{})));
    means[row] = mean;
    inverses[row] = round(1 / deviation);
    call.mean[first_row + row] = mean[0];
    call.deviation[first_row + row] = deviation[0];
  });

  along_rows([&](Index first, Index count) __attribute__((always_inline)) {
    unrolled<kCount>([&](int i) {
      __builtin_prefetch(x + (kRows + i / kVectors) * length + first + i % kVectors * kLanes);
    });
    unrolled<kCount>(
        [&](int i) { v[i] = range.round(get(y, length, first, count, i) - means[i / kVectors]); });
    unrolled<kCount>([&](int i) { v[i] = range.round(v[i] * inverses[i / kVectors]); });
    if (gamma) {
      unrolled<kCount>([&](int i) {
        v[i] = Range::multiply_add(v[i], get(gamma, 0, first, count, i),
                                   get(beta, 0, first, count, i)) +
               0;
      });
    }
    F32 total{};
    unrolled<kCount>([&](int i) { total += v[i], put(first, count, i, v[i]); });
    witness += total * 0;
  });
  return !any(witness != 0);
}

}  // namespace

void nnpi_layer_norm(const LayerNormCall& call) {
  constexpr int kRows = kLanes == 16 ? 4 : 1;
  parallel_ranges(call.rows, round_up(ceil_div(kGrain, call.length), kRows),
                  [&](Index begin, Index end) {
                    for (Index first = begin; first < end; first += kRows) {
                      if (first + kRows <= end && normalize_rows<InRange, kRows>(call, first))
                        continue;
                      for (Index row = first; row < std::min(first + kRows, end); ++row)
                        normalize_rows<AnyRange, 1>(call, row);
                    }
                  });
}

}  // namespace fakelowp::FAKELOWP_ISA
