// Products of a few rows with float16 or bfloat16 weights, which are widened as they are read.
#pragma once

#include "cpu/gemm/blocks_kernel.h"

namespace fastrnn::cpu {
namespace {

template <DType kStored>
void multiply_stored(const Product<float>& job) {
  if (job.b.layout == Matrix<float>::kColumnMajor) return dots<kStored>(job);
  // A slab at a time, through a buffer that stays in L1.
  constexpr Index kWidth = 320, kDepth = kThinSlabDepth;
  alignas(kCacheLine) float slab[kDepth * kWidth];
  const Matrix<float> widened{slab, Matrix<float>::kStrips, kWidth, kLanes<float>};
  const auto* halves = reinterpret_cast<const std::uint16_t*>(job.b.data);
  const Index width = round_up(ceil_div(job.columns, ceil_div(job.columns, kWidth)), kLanes<float>);
  for (Index k = 0; k < job.depth; k += kDepth) {
    for (Index n = 0; n < job.columns; n += width) {
      const Index depth = smaller(kDepth, job.depth - k), columns = smaller(width, job.columns - n);
      for (Index i = 0; i < depth; ++i) {
        const std::uint16_t* row = halves + (k + i) * job.b.stride + n;
        for_each_vector<float>(columns, [&](Index j, Index lanes) FASTRNN_INLINE_LAMBDA {
          store(slab + i * kWidth + j, load_stored<kStored>(row + j, lanes));
        });
      }
      multiply_blocks<float>({job.rows, columns, depth, job.a.from(0, k), widened, job.c.from(0, n),
                              (k ? job.c : job.addend).from(0, n)});
    }
  }
}

void multiply_halves(const Product<float>& job, DType dtype) {
  dtype == DType::kFloat16 ? multiply_stored<DType::kFloat16>(job)
                           : multiply_stored<DType::kBFloat16>(job);
}

}  // namespace
}  // namespace fastrnn::cpu
