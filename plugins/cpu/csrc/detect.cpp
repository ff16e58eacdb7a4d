// Says which builds of the kernels this processor and its operating system can run.
#include <nanobind/nanobind.h>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// A process must ask Linux for permission to use AMX's registers. Old kernels refuse.
static const char* bfloat16_units() {
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  constexpr unsigned AMX = 1 << 22 | 1 << 24, AVX512_BF16 = 1 << 5;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return "";
  if ((d & AMX) == AMX && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) return "amx";
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & AVX512_BF16 ? "avx512-bf16" : "";
}
#else
static const char* bfloat16_units() { return ""; }
#endif

// The name of the int8 dot product that the AVX-512 or the NEON build may use, if there is one.
static const char* int8_units() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512vnni") ? "vnni" : "";
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "dotprod" : "";
#elif defined(__ARM_FEATURE_DOTPROD)
  return "dotprod";
#else
  return "";
#endif
}

NB_MODULE(_detect, module) {
  module.def("int8_units", int8_units);
  module.def("bfloat16_units", bfloat16_units);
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
