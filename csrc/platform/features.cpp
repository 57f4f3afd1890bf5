#include "platform/features.h"

#include <algorithm>
#include <fstream>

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

std::int64_t level2_bytes() {
  std::int64_t kilobytes = 0;
#if defined(__x86_64__)
  // Leaf 4 is Intel's own account. Its copy in AMD's leaf is often wrong under a hypervisor.
  unsigned a, b, c, d;
  if (__get_cpuid_count(4, 2, &a, &b, &c, &d) && (a >> 5 & 7) == 2) {
    kilobytes =
        std::int64_t((b >> 22) + 1) * ((b >> 12 & 1023) + 1) * ((b & 4095) + 1) * (c + 1) >> 10;
  } else if (__get_cpuid(0x80000006, &a, &b, &c, &d)) {
    kilobytes = c >> 16;
  }
#else
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kilobytes;
#endif
  // A larger one is shared by several cores.
  return std::clamp<std::int64_t>(kilobytes ? kilobytes : 1024, 256, 2048) << 10;
}

}  // namespace fastrnn::platform
