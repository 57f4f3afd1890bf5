// A hash that keeps up with the L2 cache.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/halves.h"

namespace fastrnn::cpu {
namespace {

// Each round is one-to-one in the word and in the running value, so a change to one word always
// shows. Changes to several cancel about once in 2^32 times.
inline std::uint64_t hash_words(const std::uint32_t* words, Index count) {
  constexpr int kN = kLanes<std::uint32_t>, kChains = 8;  // enough to hide a product's latency
  const auto absorb = [](Words chain, Words next) FASTRNN_INLINE_LAMBDA {
    chain = (chain ^ next) * 0x9E3779B1u;
    return chain ^ (chain >> 15);
  };
  Words all{};
  Index i = 0;
  if (count >= kChains * kN) {
    Words chains[kChains] = {};
    for (; i + kChains * kN <= count; i += kChains * kN) {
      FASTRNN_UNROLL
      for (int c = 0; c < kChains; ++c) chains[c] = absorb(chains[c], load(words + i + c * kN));
    }
    FASTRNN_UNROLL
    for (int c = 0; c < kChains; ++c) all = absorb(all, absorb(chains[c], Words{}));
  }
  for (; i < count; i += kN) {
    all = absorb(all, Words(load(reinterpret_cast<const float*>(words + i), count - i)));
  }
  const auto pairs = Vec<std::uint64_t>(all);
  std::uint64_t hash = 0;
  for (int lane = 0; lane < kN / 2; ++lane) hash = mix_bits(hash ^ pairs[lane]);
  return hash;
}

}  // namespace
}  // namespace fastrnn::cpu
