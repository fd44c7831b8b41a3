// NNPI's layer normalisation, whose sums run in 32 lanes of its own.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/nnpi.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 15;
constexpr int kDeviceLanes = 32, kVectors = kDeviceLanes / kLanes;

using Mac = F32 (*)(F32, F32, F32);

FAKELOWP_INLINE F32 any_mac(F32 a, F32 b, F32 c) { return mac(a, b, c); }

FAKELOWP_INLINE bool all_finite(F32 x) { return !any(~(abs(x) < kInfinity)); }

float fold_neighbours(F32 (&sums)[kVectors], Clamped round) {
  F32 pairs[kVectors + 1] = {};
  std::copy_n(sums, kVectors, pairs);
  for (int count = kDeviceLanes; count > 1; count /= 2) {
    for (int i = 0; i * 2 * kLanes < count; ++i) {
      pairs[i] = round(every_other<0>(pairs[2 * i], pairs[2 * i + 1]) +
                       every_other<1>(pairs[2 * i], pairs[2 * i + 1]));
    }
  }
  return pairs[0][0];
}

// Returns whether every multiply-add gave a finite result.
template <Mac kMac>
bool normalize_row(const LayerNormCall& call, Index row) {
  const Index length = call.length;
  const float* const x = call.x + row * length;
  float* const y = call.y + row * length;
  const Clamped round{call.limit};
  const F32 share = round(splat(static_cast<float>(1.0 / length)));

  F32 sums[kVectors] = {}, squares[kVectors] = {};
  const auto accumulate = [&](Index first, Index count) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      const Index i = first + j * kLanes, left = count - j * kLanes;
      if (left <= 0) break;
      // A padding lane adds +0, which changes no sum that mac has made.
      const F32 v = round(load_first(x + i, left));
      __builtin_prefetch(x + i + length);
      store_first(y + i, v, left);
      sums[j] = kMac(v, share, sums[j]);
      squares[j] = kMac(v, round(v * share), squares[j]);
    }
  };
  Index first = 0;
  for (; first + kDeviceLanes <= length; first += kDeviceLanes) accumulate(first, kDeviceLanes);
  accumulate(first, length - first);

  F32 witness{};  // Becomes NaN with the first result that is not finite.
  for (int j = 0; j < kVectors; ++j) witness += (sums[j] + squares[j]) * 0;
  const F32 mean = splat(fold_neighbours(sums, round));
  const F32 variance = at_least(mac(mean, -mean, splat(fold_neighbours(squares, round))), F32{});
  const F32 deviation = round(sqrt(at_least(round(variance + round(call.epsilon)), F32{})));
  const F32 inverse = round(1 / deviation);
  call.mean[row] = mean[0];
  call.deviation[row] = deviation[0];

  const float *const gamma = call.gamma, *const beta = call.beta;
  for (Index i = 0; i < length; i += kLanes) {
    F32 v = round(round(load_first(y + i, length - i) - mean) * inverse);
    if (gamma) {
      v = kMac(v, load_first(gamma + i, length - i), load_first(beta + i, length - i));
      witness += v * 0;
    }
    store_first(y + i, v, length - i);
  }
  return all_finite(witness);
}

}  // namespace

void nnpi_layer_norm(const LayerNormCall& call) {
  parallel_ranges(call.rows, ceil_div(kGrain, call.length), [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      if (!normalize_row<mac_in_range>(call, row)) normalize_row<any_mac>(call, row);
    }
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
