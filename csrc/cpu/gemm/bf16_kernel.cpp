// Float32 products whose operands are rounded to bfloat16, on AVX-512's dot-product instruction.
// Two neighbours in depth share one 32-bit element, so the tiles and cache loops are float32's own.
#include "cpu/gemm/blocks_kernel.h"

namespace fastrnn::cpu {
namespace {

using Floats = Vec<float>;
using FloatMatrix = Matrix<float>;
constexpr Index kN = kLanes<float>;

// Rounding an operand that is not yet packed only pays if this many rows share it.
constexpr Index kMinRows = 24;
constexpr Index kRoundedRows = 192;  // of a at a time, on the stack

// The pairs of up to 32 consecutive values; those past n are zero.
FASTRNN_INLINE Floats pairs_along(const float* p, Index n) {
  return Floats(_mm512_cvtne2ps_pbh(n > kN ? load(p + kN, n - kN) : Floats{}, load(p, n)));
}

// Lane i pairs lane i of `even` with lane i of `odd`.
FASTRNN_INLINE Floats pairs_across(Floats even, Floats odd) {
  const Bits<Floats> halves = lane_numbers<Bits<Floats>>() * 0x10001 + (kN << 16);
  return Floats(_mm512_permutexvar_epi16(__m512i(halves), __m512i(_mm512_cvtne2ps_pbh(odd, even))));
}

void pack_pairs(const FloatMatrix to, const FloatMatrix from, Index depth, Index columns) {
  if (from.layout == FloatMatrix::kColumnMajor) {
    for (Index n = 0; n < columns; n += kN) {
      for (Index k = 0; k < depth; k += 2 * kN) {
        Floats block[kN];
        FASTRNN_UNROLL
        for (int i = 0; i < kN; ++i) {
          block[i] =
              pairs_along(from.data + smaller(n + i, columns - 1) * from.stride + k, depth - k);
        }
        transpose(block);
        float* out = to.data + n / kN * to.strip_stride + k / 2 * to.stride;
        FASTRNN_UNROLL
        for (int i = 0; i < kN; ++i) {
          if (k + 2 * i < depth) store(out + i * to.stride, block[i]);
        }
      }
    }
    return;
  }
  const Index strip = from.layout == FloatMatrix::kStrips ? from.strip_stride : kN;
  constexpr Index kBand = 8;  // source rows at a time, as in pack
  for (Index band = 0; band < depth; band += kBand) {
    for_each_vector<float>(columns, [&](Index n, Index count) FASTRNN_INLINE_LAMBDA {
      for (Index k = band; k < smaller(band + kBand, depth); k += 2) {
        const float* in = from.data + k * from.stride + n / kN * strip;
        store(to.data + n / kN * to.strip_stride + k / 2 * to.stride,
              pairs_across(load(in, count),
                           k + 1 < depth ? load(in + from.stride, count) : Floats{}));
      }
    });
  }
}

struct Bf16 : Exact {
  static constexpr Index kPerElement = 2;

  static FASTRNN_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(b), __m512bh(a));
  }
};

template <>
struct Panels<Bf16> {
  static constexpr auto pack = pack_pairs;

  static FASTRNN_INLINE bool in_place(const Product<float>& job) {
    return job.b.layout == FloatMatrix::kPairs;
  }
};

// A block's a in pairs, transposed or not as it was.
Rows<float> rounded_a(const Product<float>& block, float* buffer) {
  if (block.transposed) {
    const Rows<float> rounded{buffer, kRoundedRows + kN};
    pack_pairs({buffer, FloatMatrix::kPairs, rounded.stride, kN},
               {block.a.data, FloatMatrix::kRowMajor, block.a.stride}, block.depth, block.rows);
    return rounded;
  }
  const Rows<float> rounded{buffer, kDepthBlock + kN};
  for (Index r = 0; r < block.rows; ++r) {
    for (Index k = 0; k < block.depth; k += 2 * kN) {
      store(rounded[r] + k / 2, pairs_along(block.a[r] + k, block.depth - k));
    }
  }
  return rounded;
}

}  // namespace

void pack_bf16(const FloatMatrix& to, const FloatMatrix& from, Index depth, Index columns) {
  if (to.layout == FloatMatrix::kPairs) return pack_pairs(to, from, depth, columns);
  kTable_avx512.float32.pack(to, from, depth, columns);
}

void multiply_bf16(const Product<float>& job) {
  if (job.b.layout != FloatMatrix::kPairs && (job.rows < kMinRows || job.depth < kMinRows)) {
    return kTable_avx512.float32.multiply(job);
  }
  alignas(kCacheLine) float buffer[(kRoundedRows + kN) * (kDepthBlock + kN)];
  for_each_block<Bf16>(job, kRoundedRows, [&](Product<float> block, const float* following) {
    block.a = rounded_a(block, buffer);
    multiply_block<Bf16>(block, following);
  });
}

}  // namespace fastrnn::cpu
