// Rounding of whole arrays.
#include "core/threads.hpp"
#include "kernels/entry_points.hpp"
#include "kernels/vector/rounding.hpp"

namespace fakelowp::FAKELOWP_ISA {
namespace {

constexpr Index kGrain = 1 << 18;        // Divides 2^32, so a task has one random key.
constexpr Index kBeyondCache = 1 << 22;  // From here on, outputs would only evict the inputs.

// The random bits of an element depend on the seed and on its index alone.
class Noise {
 public:
  Noise(std::uint64_t seed, Index index) {
    std::uint64_t key = seed + 0x9E3779B97F4A7C15u * (static_cast<std::uint64_t>(index >> 32) + 1);
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9u;
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBu;
    key ^= key >> 31;
    low_ = static_cast<std::uint32_t>(key);
    high_ = static_cast<std::uint32_t>(key >> 32);
  }

  FAKELOWP_INLINE U32 operator()(Index index) const {
    U32 x = ((U32)lane_numbers() + static_cast<std::uint32_t>(index)) * 0x9E3779B9u + low_;
    x = (x ^ (x >> 16)) * 0x7FEB352Du + high_;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
  }

 private:
  std::uint32_t low_, high_;
};

// Fills out[begin, end) with produce(index, count), a vector at a time.
template <class Produce>
FAKELOWP_INLINE void fill(const RoundCall& call, Index begin, Index end, Produce produce) {
  float* const out = call.out;
  Index i = begin;
  if (call.size >= kBeyondCache) {
    const Index misplaced = reinterpret_cast<std::uintptr_t>(out + i) / sizeof(float) % kLanes;
    const Index head = std::min(kLanes - misplaced, end - i);
    store_first(out + i, produce(i, head), head);
    for (i += head; i + kLanes <= end; i += kLanes) stream(out + i, produce(i, kLanes));
    stream_fence();
  }
  for (; i + kLanes <= end; i += kLanes) store(out + i, produce(i, kLanes));
  if (i < end) store_first(out + i, produce(i, end - i), end - i);
}

template <Rounding kMode>
void round_floats(const RoundCall& call, Index begin, Index end) {
  const float* const x = static_cast<const float*>(call.x);
  if constexpr (kMode == Rounding::nearest_even) {
    Narrower(call.narrowing).specialise([&](auto narrow) {
      fill(call, begin, end,
           [=](Index i, Index count) { return narrow(load_first(x + i, count)); });
    });
  } else {
    fill(call, begin, end,
         [x, to = call.narrowing, noise = Noise(call.seed, begin)](Index i, Index count) {
           return round_bits<kMode>(load_first(x + i, count), to, noise(i));
         });
  }
}

template <Rounding kMode>
void round_doubles(const RoundCall& call, Index begin, Index end) {
  using HalfU32 = std::uint32_t __attribute__((vector_size(2 * kLanes)));
  const double* const x = static_cast<const double*>(call.x);
  fill(call, begin, end,
       [x, to = call.narrowing, noise = Noise(call.seed, begin)](Index i, Index count) {
         Wide values{};
         std::memcpy(&values, x + i, count * sizeof(double));
         HalfU32 random[2];
         store(random, noise(i));
         return to_float(
             {round_bits<kMode>(values.low, to, __builtin_convertvector(random[0], U64)),
              round_bits<kMode>(values.high, to, __builtin_convertvector(random[1], U64))});
       });
}

template <Rounding kMode>
void round_all(const RoundCall& call) {
  parallel_ranges(call.size, kGrain, [&](Index begin, Index end) {
    (call.is_double ? round_doubles<kMode> : round_floats<kMode>)(call, begin, end);
  });
}

}  // namespace

void round(const RoundCall& call) {
  using enum Rounding;
  constexpr void (*kByMode[])(const RoundCall&) = {
      round_all<nearest_even>, round_all<nearest_away>, round_all<toward_zero>, round_all<up>,
      round_all<down>,         round_all<odd>,          round_all<stochastic>};
  kByMode[static_cast<int>(call.narrowing.mode)](call);
}

}  // namespace fakelowp::FAKELOWP_ISA
