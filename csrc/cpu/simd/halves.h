// Vectors to and from float16 and bfloat16 in memory. Both round to nearest, with ties to even.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

using Words = Vec<std::uint32_t>;
using HalfWords = VectorOf<std::uint16_t, kVectorBytes / 2>::Type;

// Reads min(n, lanes) elements; the other lanes are zero.
FASTRNN_INLINE Vec<float> load_halves(const std::uint16_t* p, Index n, DType dtype) {
  HalfWords stored{};
  n >= kLanes<float> ? std::memcpy(&stored, p, sizeof stored) : std::memcpy(&stored, p, 2 * n);
#if defined(__AVX512F__)
  return dtype == DType::kFloat16 ? _mm512_cvtph_ps(__m256i(stored))
                                  : Vec<float>(Words(_mm512_cvtepu16_epi32(__m256i(stored))) << 16);
#elif defined(__F16C__)
  return dtype == DType::kFloat16 ? _mm256_cvtph_ps(__m128i(stored))
                                  : Vec<float>(Words(_mm256_cvtepu16_epi32(__m128i(stored))) << 16);
#else
  const Words bits = __builtin_convertvector(stored, Words);
  if (dtype == DType::kBFloat16) return Vec<float>(bits << 16);
  const Words size = bits & 0x7FFF;
  const Words normal = (size << 13) + (112 << 23), special = (size << 13) | 0x7F800000;
  const Vec<float> tiny = __builtin_convertvector(Bits<Vec<float> >(size), Vec<float>) * 0x1p-24f;
  return Vec<float>((size >= 0x7C00  ? special
                     : size >= 0x400 ? normal
                                     : Words(tiny)) |
                    (bits & 0x8000) << 16);
#endif
}

// An element of an array of that type, as the kernels for T address it.
template <DType kStored, class T>
using Stored = std::conditional_t<is_half(kStored), std::uint16_t, T>;

template <DType kStored, class S>
FASTRNN_INLINE auto load_stored(const S* p, Index n) {
  if constexpr (is_half(kStored)) {
    return load_halves(p, n, kStored);
  } else {
    return load(p, n);
  }
}

// Writes min(n, lanes) elements.
FASTRNN_INLINE void store_halves(std::uint16_t* p, Vec<float> v, Index n, DType dtype) {
  const Words sign = Words(v) >> 16 & 0x8000, size = Words(v) & 0x7FFFFFFF;
  Words bits;
  if (dtype == DType::kBFloat16) {
    bits = (size + 0x7FFF + (size >> 16 & 1)) >> 16;
  } else {
    const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const Words tiny = Words(Vec<float>(size) + 0.5f) - 0x3F000000;  // the addition rounds
    bits = size >= 0x47800000 ? Words{} + 0x7C00 : size >= 0x38800000 ? normal : tiny;
  }
  bits = size > 0x7F800000 ? Words{} + 0x7FFF : bits;  // NaN in both formats
  const HalfWords stored = __builtin_convertvector(bits | sign, HalfWords);
  n >= kLanes<float> ? std::memcpy(p, &stored, sizeof stored) : std::memcpy(p, &stored, 2 * n);
}

}  // namespace
}  // namespace fastrnn::cpu
