// Says which builds of the kernels this processor and its operating system can run.
#include <nanobind/nanobind.h>

NB_MODULE(_detect, module) {
  module.def("instruction_sets", [] {
    nanobind::list best_first;
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // implies F16C
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      best_first.append("avx512");
    if (avx2) best_first.append("avx2");
#elif defined(__aarch64__)
    best_first.append("neon");
#endif
    best_first.append("portable");
    return best_first;
  });
}
