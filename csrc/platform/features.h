// What this machine's processor has.
#pragma once

namespace fastrnn::platform {

// Instructions that the operating system allows too.
struct Features {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16;
  bool dotprod;  // Arm's
};

Features features();

}  // namespace fastrnn::platform
