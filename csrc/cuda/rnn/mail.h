// How the blocks of a cooperative grid pass values through L2 with no fence and no counter: the
// last bit of each word says which round it belongs to, and readers poll the words themselves.
#pragma once

#include "cuda/runtime/plan.h"
#include "cuda/runtime/primitives.h"

namespace fastrnn::cuda {

class Stamp {
 public:
  // An empty mailbox holds zeros, so the first round's bit is 1.
  FASTRNN_DEVICE explicit Stamp(int round) : bit_(~round & 1) {}

  // A float gives up its last bit. Rounding to odd has no bias, and no carry to spoil a NaN.
  template <class Element>
  FASTRNN_DEVICE std::uint32_t on(Element value) const {
    if constexpr (sizeof value == 2) {
      return std::uint32_t(value.bits) << 16 | bit_;
    } else {
      const auto bits = bits_as<std::uint32_t>(value);
      return ((bits | (bits << 1 & 2)) & ~1u) | bit_;
    }
  }

  template <class Element>
  static FASTRNN_DEVICE Packet<Element, 4> opened(const Words& w) {
    if constexpr (sizeof(Element) == 2) {
      const auto pair = [&](int i) { return w[i] >> 16 | (w[i + 1] & 0xffff0000); };
      return bits_as<Packet<Element, 4>>(Packet<std::uint32_t, 2>{{pair(0), pair(2)}});
    } else {
      return bits_as<Packet<Element, 4>>(Words{{w[0] & ~1u, w[1] & ~1u, w[2] & ~1u, w[3] & ~1u}});
    }
  }

  // Waits for a thread's `count` vectors, one in each sheet, and calls take(sheet, exists, words)
  // in order. It may go on for a few sheets more, with zeros.
  template <int kInFlight, class Take>
  FASTRNN_DEVICE void collect(const Words* mail, int count, const Take& take) const {
    FASTRNN_NO_UNROLL
    for (int first = 0; first < count; first += kInFlight, mail += kInFlight * kSheetVectors) {
      const int here = minimum(count - first, kInFlight);
      Words words[kInFlight] = {};
      std::uint32_t missing = (1u << here) - 1;
      int spins = 0;
      FASTRNN_NO_UNROLL
      do {
        if (++spins == kMaxSpins) trap();
        FASTRNN_UNROLL
        for (int k = 0; k < kInFlight; ++k) {
          if (!(missing >> k & 1)) continue;
          if (spins > 1) idle_while(mail + k * kSheetVectors, words[k]);
          words[k] = poll(mail + k * kSheetVectors);
        }
        missing &= stale(words);
      } while (missing);
      FASTRNN_UNROLL
      for (int k = 0; k < kInFlight; ++k) take(first + k, k < here, words[k]);
    }
  }

 private:
  // About a minute. A cooperative launch runs all blocks at once, so only a fault can reach it.
  static constexpr int kMaxSpins = 1 << 27;

  // A bit for each vector that has a word of another round.
  template <int kCount>
  FASTRNN_DEVICE std::uint32_t stale(const Words (&vectors)[kCount]) const {
    std::uint32_t bits = 0;
    FASTRNN_UNROLL
    for (const Words& w : vectors) {
      const std::uint32_t differs = (w[0] ^ bit_) | (w[1] ^ bit_) | (w[2] ^ bit_) | (w[3] ^ bit_);
      bits = bits >> 1 | differs << 31;  // one instruction
    }
    return bits >> (32 - kCount);
  }

  std::uint32_t bit_;
};

}  // namespace fastrnn::cuda
