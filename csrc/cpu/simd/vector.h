// Vectors of the instruction set that this object is compiled for.
//
// All that includes this has internal linkage, and uses no library code that could be left
// out of line: the linker would merge such copies across instruction sets.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/types.h"

#define FASTRNN_UNROLL _Pragma("GCC unroll 16")
#define FASTRNN_INLINE_LAMBDA __attribute__((always_inline))

namespace fastrnn::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#define FASTRNN_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#define FASTRNN_X86(name) _mm256_##name
#elif defined(__SSE2__)
constexpr int kVectorBytes = 16, kRegisters = 15;  // without FMA, one register holds products
#define FASTRNN_X86(name) _mm_##name
#else
constexpr int kVectorBytes = 16, kRegisters = 32;
#endif

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(sizeof(T)), may_alias));
};

template <class T>
using Vec = typename VectorOf<T>::Type;
template <class V>
using Element = std::remove_cvref_t<decltype(V{}[0])>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// The integer vector of V's shape.
template <class V>
using Bits = Vec<std::conditional_t<sizeof(Element<V>) == 4, std::int32_t, std::int64_t>>;

template <class T>
FASTRNN_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};  // subtracting +0 changes no value, so it compiles to a broadcast
}

template <class V>
FASTRNN_INLINE V lane_numbers() {
  V numbers{};
  FASTRNN_UNROLL
  for (int i = 0; i < int(sizeof(V) / sizeof(Element<V>)); ++i) numbers[i] = i;
  return numbers;
}

// True in the first n lanes.
template <class T>
FASTRNN_INLINE auto first_lanes(Index n) {
  return lane_numbers<Bits<Vec<T>>>() < int(n);
}

template <class T>
FASTRNN_INLINE Vec<T> load(const T* p) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(p);
}

template <class T>
FASTRNN_INLINE void store(T* p, Vec<T> v) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(p) = v;
}

// Reads min(n, lanes) elements; the other lanes are zero.
template <class T>
FASTRNN_INLINE Vec<T> load(const T* p, Index n) {
  if (n >= kLanes<T>) return load(p);
#if defined(FASTRNN_SANITIZED)  // GCC's sanitizers do not see masked accesses
  Vec<T> v{};
  std::memcpy(&v, p, n * sizeof(T));
  return v;
#elif defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << n) - 1, p);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << n) - 1, p);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(p, __m256i(first_lanes<T>(n)));
  if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(p, __m256i(first_lanes<T>(n)));
#else
  Vec<T> v{};
  FASTRNN_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) v[i] = i < n ? p[i] : 0;
  return v;
#endif
}

// Writes n < kCount elements of a vector of kCount: half of it or not, then a quarter, and so on.
template <int kCount, class T, class V>
FASTRNN_INLINE void store_in_halves(T* p, V v, Index n) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kHalf == 1) {
    if (n & 1) *p = v[0];
  } else {
    using Half = VectorOf<T, kHalf * sizeof(T)>;
    const auto half = [&]<int kFirst, int... kI>(std::integer_sequence<int, kI...>)
                          FASTRNN_INLINE_LAMBDA { return typename Half::Type{v[kFirst + kI]...}; };
    constexpr auto kEach = std::make_integer_sequence<int, kHalf>{};
    auto rest = half.template operator()<0>(kEach);
    if (n & kHalf) {
      *reinterpret_cast<typename Half::Unaligned*>(p) = rest;
      p += kHalf, rest = half.template operator()<kHalf>(kEach);
    }
    store_in_halves<kHalf>(p, rest, n);
  }
}

// Writes min(n, lanes) elements.
template <class T>
FASTRNN_INLINE void store(T* p, Vec<T> v, Index n) {
  if (n >= kLanes<T>) return store(p, v);
#if defined(FASTRNN_SANITIZED)
  std::memcpy(p, &v, n * sizeof(T));
#elif defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(p, (1u << n) - 1, v);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(p, (1u << n) - 1, v);
#else
  store_in_halves<kLanes<T>>(p, v, n);  // AVX2's masked store is microcoded on AMD
#endif
}

template <class T>
FASTRNN_INLINE Vec<T> load_or(const T* p, Index n, Vec<T> filler) {
  return n >= kLanes<T> ? load(p) : first_lanes<T>(n) ? load(p, n) : filler;
}

// Calls body(offset, n) for each vector of a row; n is a constant in the main loop.
template <class T, class Body>
FASTRNN_INLINE void for_each_vector(Index width, Body body) {
  Index j = 0;
  for (; j + kLanes<T> <= width; j += kLanes<T>) body(j, kLanes<T>);
  if (j < width) body(j, (width - j) % kLanes<T>);
}

// These two return x when either argument is NaN.
template <class V>
FASTRNN_INLINE V at_most(V limit, V x) {
#ifdef FASTRNN_X86
  if constexpr (sizeof(Element<V>) == 4) return FASTRNN_X86(min_ps)(limit, x);
  if constexpr (sizeof(Element<V>) == 8) return FASTRNN_X86(min_pd)(limit, x);
#else
  return limit < x ? limit : x;
#endif
}

template <class V>
FASTRNN_INLINE V at_least(V limit, V x) {
#ifdef FASTRNN_X86
  if constexpr (sizeof(Element<V>) == 4) return FASTRNN_X86(max_ps)(limit, x);
  if constexpr (sizeof(Element<V>) == 8) return FASTRNN_X86(max_pd)(limit, x);
#else
  return limit > x ? limit : x;
#endif
}

template <class V>
FASTRNN_INLINE V square_root(V x) {
#ifdef FASTRNN_X86
  if constexpr (sizeof(Element<V>) == 4) return FASTRNN_X86(sqrt_ps)(x);
  if constexpr (sizeof(Element<V>) == 8) return FASTRNN_X86(sqrt_pd)(x);
#else
  for (int i = 0; i < kLanes<Element<V>>; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
#endif
}

// Lane i of the result is lane pick(i) of a followed by b.
template <class V, class Pick>
FASTRNN_INLINE V shuffle(V a, V b, Pick) {
  return [&]<int... kI>(std::integer_sequence<int, kI...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick{}(kI)...);
#else
    return __builtin_shuffle(a, b, Bits<V>{Pick{}(kI)...});
#endif
  }(std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

// Interleaves the lower (0) or upper (1) halves of a and b.
template <int kHalf, class V>
FASTRNN_INLINE V zip(V a, V b) {
  constexpr int kN = kLanes<Element<V>>;
  return shuffle(a, b, [](int i) { return kHalf * kN / 2 + i / 2 + i % 2 * kN; });
}

// AVX2 is slow to move lanes between a vector's halves. These zip within each, and swap them whole.

template <int kHalf, class V>
FASTRNN_INLINE V zip_within(V a, V b) {
  return shuffle(a, b, [](int i) { return i / 4 * 4 + 2 * kHalf + i % 4 / 2 + i % 2 * 8; });
}

template <int kHalf, class V>
FASTRNN_INLINE V join_halves(V a, V b) {
  return shuffle(a, b, [](int i) { return 4 * kHalf + i % 4 + i / 4 * 8; });
}

template <class V>
FASTRNN_INLINE void transpose_by_halves(V* rows) {
  V quads[8];
  FASTRNN_UNROLL
  for (int i = 0; i < 8; i += 4) {
    const V low[] = {zip_within<0>(rows[i], rows[i + 2]), zip_within<0>(rows[i + 1], rows[i + 3])};
    const V high[] = {zip_within<1>(rows[i], rows[i + 2]), zip_within<1>(rows[i + 1], rows[i + 3])};
    quads[i] = zip_within<0>(low[0], low[1]), quads[i + 1] = zip_within<1>(low[0], low[1]);
    quads[i + 2] = zip_within<0>(high[0], high[1]), quads[i + 3] = zip_within<1>(high[0], high[1]);
  }
  FASTRNN_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = join_halves<0>(quads[i], quads[i + 4]);
    rows[i + 4] = join_halves<1>(quads[i], quads[i + 4]);
  }
}

template <class V, int kN>
FASTRNN_INLINE void transpose(V (&rows)[kN]) {
  if constexpr (kVectorBytes == 32 && kN == 8) return transpose_by_halves(rows);
  FASTRNN_UNROLL
  for (int done = 1; done < kN; done *= 2) {
    V zipped[kN];
    FASTRNN_UNROLL
    for (int i = 0; i < kN / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kN / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kN / 2]);
    }
    FASTRNN_UNROLL
    for (int i = 0; i < kN; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result combines the lanes of rows[i]. Overwrites rows.
template <class V, int kN, class Combine>
FASTRNN_INLINE V fold_each(V (&rows)[kN], Combine combine) {
  if constexpr (kVectorBytes == 32 && kN == 8) {
    const auto pair = [&](V a, V b) { return combine(zip_within<0>(a, b), zip_within<1>(a, b)); };
    const V low = pair(pair(rows[0], rows[2]), pair(rows[1], rows[3]));
    const V high = pair(pair(rows[4], rows[6]), pair(rows[5], rows[7]));
    return combine(join_halves<0>(low, high), join_halves<1>(low, high));
  }
  FASTRNN_UNROLL
  for (int half = kN / 2; half; half /= 2) {
    FASTRNN_UNROLL
    for (int i = 0; i < half; ++i) {
      rows[i] = combine(zip<0>(rows[i], rows[i + half]), zip<1>(rows[i], rows[i + half]));
    }
  }
  return rows[0];
}

template <class V, int kN>
FASTRNN_INLINE V sum_each(V (&rows)[kN]) {
  return fold_each(rows, [](V a, V b) { return a + b; });
}

}  // namespace
}  // namespace fastrnn::cpu
