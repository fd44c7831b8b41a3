#include "core/kernels.hpp"

#include <atomic>
#include <stdexcept>

namespace fakelowp {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found{&baseline::kKernels};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with these two has F16C, which older Clang cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512::kKernels);
  }
#endif
  return found;
}

std::atomic<const Kernels*>& active() {
  static std::atomic<const Kernels*> kernels{available_kernels().back()};
  return kernels;
}

}  // namespace

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> found = detect();
  return found;
}

const Kernels& active_kernels() { return *active(); }

void select_kernels(const std::string& name) {
  std::string names;
  for (const Kernels* kernels : available_kernels()) {
    if (kernels->name == name) {
      active() = kernels;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw std::invalid_argument("this CPU has no instruction set '" + name +
                              "'; use one of: " + names);
}

}  // namespace fakelowp
