// The thread's floating-point control word, which other libraries change behind our back.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fakelowp {

#if defined(__x86_64__)
constexpr std::uint64_t kDefaultFloatState = 0x1F80;
constexpr std::uint64_t kTowardZeroFloatState = kDefaultFloatState | 3 << 13;
constexpr std::uint64_t kDownwardFloatState = kDefaultFloatState | 1 << 13;
inline std::uint64_t float_state() { return _mm_getcsr(); }
inline void set_float_state(std::uint64_t state) { _mm_setcsr(static_cast<unsigned>(state)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kDefaultFloatState = 0;
constexpr std::uint64_t kTowardZeroFloatState = 3 << 22;
constexpr std::uint64_t kDownwardFloatState = 2 << 22;
inline std::uint64_t float_state() {
  std::uint64_t state;
  asm volatile("mrs %0, fpcr" : "=r"(state));
  return state;
}
inline void set_float_state(std::uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state)); }
#else
#error "fakelowp supports x86-64 and AArch64"
#endif

// Nearest-even rounding and gradual underflow for as long as it lives.
class DefaultFloatState {
 public:
  DefaultFloatState() { set_float_state(kDefaultFloatState); }
  ~DefaultFloatState() { set_float_state(saved_); }
  DefaultFloatState(const DefaultFloatState&) = delete;
  DefaultFloatState& operator=(const DefaultFloatState&) = delete;

 private:
  std::uint64_t saved_ = float_state();
};

// Calls work() in another floating-point state. It must not throw. Compilers move arithmetic
// across a change of state, but not out of a call.
template <class Work>
void in_float_state(std::uint64_t state, Work work) {
  const std::uint64_t saved = float_state();
  set_float_state(state);
  [&]() __attribute__((noinline)) { work(); }();
  set_float_state(saved);
}

}  // namespace fakelowp
