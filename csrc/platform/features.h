// What this machine's processor has.
#pragma once

#include <cstdint>

namespace fastrnn::platform {

// Instructions that the operating system allows too.
struct Features {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16;
  bool dotprod;  // Arm's
};

Features features();

// The size of a core's second-level cache.
std::int64_t level2_bytes();

}  // namespace fastrnn::platform
