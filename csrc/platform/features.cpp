#include "platform/features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fastrnn::platform {

Features features() {
  Features has{};
#if defined(__x86_64__)
  // These builtins also check that the operating system saves the registers.
  __builtin_cpu_init();
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = has.avx512 && __builtin_cpu_supports("avx512bf16");
  unsigned a, b, c, d;  // Clang has no name for this one
  has.avx_vnni = has.avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
#elif defined(__aarch64__) && defined(__linux__)
  has.dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  has.dotprod = true;
#endif
  return has;
}

}  // namespace fastrnn::platform
