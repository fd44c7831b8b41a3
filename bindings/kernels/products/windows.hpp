// Loading one tap of neighbouring windows of a convolution, straight from the image.
#pragma once

#include "kernels/vector/elements.hpp"

namespace fakelowp::FAKELOWP_ISA {

template <int kStep>
FAKELOWP_INLINE bool are_evenly_spaced(const Index* offsets) {
  Index uneven = 0;
#pragma GCC unroll 16
  for (int i = 1; i < kLanes; ++i) uneven |= offsets[i] - offsets[0] - i * kStep;
  return !uneven;
}

// Calls body(fetch), where lane i of fetch(tap) is tap[offsets[i]], and +0 from `left` on.
//
// The windows are mostly neighbours in one row of the image, or the end of one row and the start
// of the next. No load reaches beyond the first and the last element that is wanted.
template <class Body>
FAKELOWP_INLINE void with_window_lanes(const Index* offsets, Index left, Body body) {
  const int count = static_cast<int>(std::min<Index>(kLanes, left));
  const Index first = offsets[0], last = offsets[count - 1], last_vector = last - (kLanes - 1);
  if (count == kLanes && are_evenly_spaced<1>(offsets)) {
    return body([=](const float* tap) { return load(tap + first); });
  }
  if (count == kLanes && are_evenly_spaced<2>(offsets)) {
    return body([=](const float* tap) {
      return [&]<int... i>(std::integer_sequence<int, i...>) {
        return __builtin_shufflevector(load(tap + first), load(tap + last_vector),
                                       (2 * i + (i >= kLanes / 2))...);
      }(std::make_integer_sequence<int, kLanes>());
    });
  }
  const auto run_from = [&](int lane) {
    int end = lane + 1;
    while (end < count && offsets[end] == offsets[end - 1] + 1) ++end;
    return end;
  };
  const int first_run = run_from(0);
  if (count == kLanes && run_from(first_run) == kLanes && last_vector > first) {
    const I32 in_first_run = lane_numbers() < first_run;
    return body([=](const float* tap) {
      return in_first_run ? load(tap + first) : load(tap + last_vector);
    });
  }
  Index lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = offsets[std::min(i, count - 1)];
  const I32 inside = lane_numbers() < count;
  body([&](const float* tap) {
    const auto offset = [&](int i) { return lanes[i]; };
    return inside ? load_each<Element::float32>(tap, offset, kLanes) : F32{};
  });
}

}  // namespace fakelowp::FAKELOWP_ISA
