// Integer products on the instruction set that this object is compiled for. Integers travel in
// floats, two or four to an element, so the tiles and cache loops are float32's own. The sums are
// exact, and so the same on every instruction set.
#pragma once

#include "cpu/gemm/tile_kernel.h"

namespace fastrnn::cpu {
namespace {

using Floats = Vec<float>;
using Ints = Bits<Floats>;

// In assembly, because GCC copies each sum twice around its intrinsics.
#if defined(__AVX512VNNI__)
#define FASTRNN_VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
#define FASTRNN_VNNI(name, sum, a, b) \
  asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

struct Integers : Exact {
  static FASTRNN_INLINE Floats add(Floats sum, Floats other) {
    using Wrapping = Vec<std::uint32_t>;
    return Floats(Wrapping(sum) + Wrapping(other));
  }
  static FASTRNN_INLINE Floats as_floats(Floats sum) {
    return __builtin_convertvector(Ints(sum), Floats);
  }
};

#ifdef __AVX2__
// After each operand's integers comes their step: what a 1 stands for.
struct Int16 : Integers {
  static constexpr Index kPerElement = 2;

#ifdef FASTRNN_VNNI
  static FASTRNN_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    FASTRNN_VNNI("vpdpwssd", sum, a, b);
    return sum;
  }
#else
  static constexpr int kSpareRegisters = 1;

  static FASTRNN_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    const __m256i pairs = _mm256_madd_epi16(__m256i(a), __m256i(b));
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(pairs));
    return sum;
  }
#endif

  static FASTRNN_INLINE Floats value(Floats sum, Rows<const float> a, Rows<const float> b) {
    return as_floats(sum) * load(b[0]) * *a[0];
  }
};
#endif

// After a's step comes the integer that stands for zero, and after b's the sum of its integers.
struct Int8 : Integers {
  static constexpr Index kPerElement = 4;

#if defined(FASTRNN_VNNI)
  static constexpr int kLowest = 0;  // of a's 256 integers; b's lie within ±127

  static FASTRNN_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    FASTRNN_VNNI("vpdpbusd", sum, a, b);
    return sum;
  }
#elif defined(__AVX2__)
  static constexpr int kLowest = 0, kSpareRegisters = 2;
  // The first instruction saturates at 16 bits, unless each pair of weights adds up to 128 at most.
  static constexpr bool kLimitsPairs = true;

  static FASTRNN_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
    const __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(fours));
    return sum;
  }
#else
  static constexpr int kLowest = -128;

  static FASTRNN_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
#endif

  static FASTRNN_INLINE Floats value(Floats sum, Rows<const float> a, Rows<const float> b) {
    return (as_floats(sum) - *a[1] * load(b[1])) * load(b[0]) * *a[0];
  }
};

}  // namespace
}  // namespace fastrnn::cpu
