// A weight's gradient on 16-bit integers: aᵀ·b, a sum over positions.
//
// Positions cannot each have a step, and an optimiser sees each row and each column of the result
// at its own scale. So the operands are balanced to have the same norm at each position, which
// gives each row and column of the result a known error. Any whose error would exceed TF32's, such
// as a feature that occurs only where the gradients have faded, is formed in float32.
#pragma once

#include "cpu/gemm/integer_kernel.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kSumDepth = 256, kSumRows = 512;
// TF32's squared error in a value, over that of 16 bits in a line of that norm.
constexpr float kErrorRatio = 1000;

// The factors that balance a block's operands.
struct Balance {
  float of_a[kSumDepth], of_b[kSumDepth];
  float squares[kSumDepth];  // of either's norm at each position, afterwards; the largest is 1
  float total = 0;           // of those
  float scale = 0;           // that the product has lost; NaN or 0 rule integers out

  FASTRNN_INLINE Balance(const Product<float>& block, const float* b_norms) {
    for (Index k = 0; k < block.depth; ++k) {
      of_a[k] = size_of({block.a[k], nullptr, block.rows}).norm[0];
      squares[k] = of_a[k] * b_norms[k];
      scale = scale >= squares[k] || scale != scale ? scale : squares[k];
    }
    if (!(scale > 1e-20f && scale < 1e30f)) scale = 0;
    for (Index k = 0; scale && k < block.depth; ++k) {
      total += squares[k] /= scale;
      const float norm = __builtin_sqrtf(squares[k]);
      of_a[k] = norm ? norm / of_a[k] : 0, of_b[k] = norm ? norm / b_norms[k] : 0;
    }
  }

  // Whether each of these columns has enough of its weight where the other operand has its own.
  FASTRNN_INLINE Ints suits(const Columns& columns) const {
    return columns.peak == 0 || columns.squares * total < kErrorRatio * columns.weighted;
  }
};

template <class Format>
void sum_block(const Product<float>& job, const float* b_norms,
               void (*exact)(const Product<float>&)) {
  const Balance balance(job, b_norms);
  if (!balance.scale) return exact(job);
  constexpr Index kElements = kSumDepth / 2 + 1, kWidth = round_up(64, kTileVectors<Format> * kN);
  alignas(kCacheLine) float a_memory[kElements * (kSumRows + kN)], b_memory[kElements * kWidth];
  const Rows<float> a{a_memory, kSumRows + kN};
  const FloatMatrix b{b_memory, FloatMatrix::kIntegers, kN, kElements * kN};

  // A single row is several times slower than one in a tile, so only a few may be left out.
  Index left_out[kSumRows / 8 + kN], count = 0;
  for (Index m = 0; m < job.rows; m += kN) {
    const Columns rows({job.a.data + m, job.a.stride}, job.depth, job.rows - m, balance.of_a,
                       balance.squares);
    const Ints suited = balance.suits(rows);
    rows.round<Format>(a.from(0, m), suited ? splat(balance.scale) : Floats{});
    for (int i = 0; i < kN; ++i) {
      if (!suited[i]) left_out[count++] = m + i;
    }
    if (count > job.rows / 8) return exact(job);
  }

  for (Index first = 0; first < job.columns; first += kWidth) {
    Product<float> panel = job;
    panel.columns = smaller(kWidth, job.columns - first);
    panel.b = job.b.from(0, first, kN);
    panel.c = job.c.from(0, first), panel.addend = job.addend.from(0, first);
    bool suited = true;
    for (Index n = 0; suited && n < panel.columns; n += kN) {
      const Columns columns({panel.b.data + n, job.b.stride}, job.depth, panel.columns - n,
                            balance.of_b, balance.squares);
      suited = max_of(balance.suits(columns) ? Floats{} : splat(1.f))[0] == 0;
      columns.round<Format>({b.from(0, n, kN).data, kN}, splat(1.f));
    }
    if (!suited) {
      exact(panel);
      continue;
    }
    multiply_block<Format, float>(
        {job.rows, panel.columns, job.depth, a, b, panel.c, panel.addend, true}, b_memory);
    for (Index i = 0; i < count; ++i) {
      const Rows<float> row = panel.c.from(left_out[i]);
      exact({1, panel.columns, job.depth, job.a.from(0, left_out[i]), panel.b, row, row, true});
    }
  }
}

// For a transposed a, and a b whose rows each lie in one piece.
template <class Format>
__attribute__((noinline)) void sum_over_positions(const Product<float>& job,
                                                  void (*exact)(const Product<float>&)) {
  const EvenParts depths(job.depth, kSumDepth), parts(ceil_div(job.rows, kN), kSumRows / kN);
  for (Index j = 0, k = 0; k < job.depth; k += depths[j++]) {
    const FloatMatrix b = job.b.from(k, 0, kN);
    float b_norms[kSumDepth];
    for (Index i = 0; i < depths[j]; ++i) {
      b_norms[i] = size_of({b.data + i * b.stride, nullptr, job.columns}).norm[0];
    }
    for (Index i = 0, m = 0; m < job.rows; m += parts[i++] * kN) {
      sum_block<Format>(
          {smaller(parts[i] * kN, job.rows - m), job.columns, depths[j], job.a.from(k, m), b,
           job.c.from(m), (k ? job.c : job.addend).from(m), true},
          b_norms, exact);
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
