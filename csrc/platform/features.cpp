#include "platform/features.h"

#include <algorithm>
#include <fstream>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fastrnn::platform {

#if defined(__x86_64__)
namespace {

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

// Zeros if the processor lacks the leaf.
Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers r{};
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

}  // namespace
#endif

Features features() {
  Features has{};
#if defined(__x86_64__)
  // Not __builtin_cpu_supports: with Zig's run-time library, it finds nothing.
  const auto all = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  if (!all(cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return has;
  constexpr unsigned kYmm = 0x06, kZmm = 0xE0;
  unsigned saved;  // the registers that the operating system saves
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const Registers first = cpuid(7), second = first.eax ? cpuid(7, 1) : Registers{};
  has.avx2 = all(saved, kYmm) && all(first.ebx, bit_AVX2);
  has.avx_vnni = has.avx2 && all(second.eax, 1 << 4);  // older Clangs have its name wrong
  has.avx512 =
      has.avx2 && all(saved, kZmm) && all(first.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512VL);
  has.avx512_vnni = has.avx512 && all(first.ecx, bit_AVX512VNNI);
  has.avx512_bf16 = has.avx512 && all(first.ebx, bit_AVX512BW) && all(second.eax, bit_AVX512BF16);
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
  if (const auto [a, b, c, d] = cpuid(4, 2); (a >> 5 & 7) == 2) {
    kilobytes =
        std::int64_t((b >> 22) + 1) * ((b >> 12 & 1023) + 1) * ((b & 4095) + 1) * (c + 1) >> 10;
  } else {
    kilobytes = cpuid(0x80000006).ecx >> 16;
  }
#elif defined(__APPLE__)
  const auto number = [](const char* name) {
    std::int64_t value = 0;  // little-endian, so a 32-bit answer fits too
    std::size_t size = sizeof value;
    sysctlbyname(name, &value, &size, nullptr, 0);
    return value;
  };
  // The performance cores share theirs.
  if (const std::int64_t cores = number("hw.perflevel0.cpusperl2")) {
    kilobytes = number("hw.perflevel0.l2cachesize") / cores >> 10;
  }
#else
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kilobytes;
#endif
  // A larger one is shared by several cores.
  return std::clamp<std::int64_t>(kilobytes ? kilobytes : 1024, 256, 2048) << 10;
}

}  // namespace fastrnn::platform
