// How far one array is from another. It measures errors, and computes no model's result.
#include <mutex>

#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/vector/simd.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 18;

}  // namespace

Distance distance(const float* found, const float* wanted, Index size) {
  Distance all{};
  std::mutex mutex;
  parallel_ranges(size, kGrain, [&](Index begin, Index end) {
    F32 gaps{}, magnitudes{};
    for (Index i = begin; i < end; i += kLanes) {
      const F32 x = load_first(found + i, end - i), y = load_first(wanted + i, end - i);
      // at_least passes over NaN, which equal infinities give too.
      gaps = at_least(gaps, (x == x) == (y == y) ? abs(x - y) : splat(kInfinity));
      magnitudes = at_least(magnitudes, abs(y) + (y - y));
    }
    const std::lock_guard lock(mutex);
    for (int lane = 0; lane < kLanes; ++lane) {
      all = {at_least(all.gap, gaps[lane]), at_least(all.magnitude, magnitudes[lane])};
    }
  });
  return all;
}

}  // namespace fakelowp::FAKELOWP_ISA
