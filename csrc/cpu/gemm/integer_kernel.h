// Float32 products on integers: weights are rounded as they are packed, and rows as they come.
//
// A step for each row bounds the error only relative to the row's norm, though a small value may
// meet a large weight. So in 16 bits the weights are *balanced*: each of b's rows is divided by its
// norm, and a's values are multiplied by that. Whatever a holds, a row of the product then has
// depth / 1090 of the squared error that TF32 would give it, and a block is at most 512 deep.
#pragma once

#include "cpu/gemm/blocks_kernel.h"
#include "cpu/gemm/rounding_kernel.h"

namespace fastrnn::cpu {
namespace {

using FloatMatrix = Matrix<float>;

constexpr Index kLineStride = kDepthBlock + 2 * kN;
constexpr Index kRoundedRows = 96;  // of a at a time, on the stack

// Calls visit(k, depth, element) for each block of depth, which starts at that element of a strip.
template <class Format, class Visit>
FASTRNN_INLINE void for_each_depth_block(Index depth, Visit visit) {
  const EvenParts blocks(ceil_div(depth, Format::kPerElement), kDepthBlock);
  for (Index i = 0, k = 0, element = 0; k < depth; ++i) {
    visit(k, smaller(blocks[i] * Format::kPerElement, depth - k), element);
    k += blocks[i] * Format::kPerElement, element += blocks[i] + kScaleElements;
  }
}

// A row that is mostly one weight would set the step for all of a, though its unit may saturate.
FASTRNN_INLINE Floats balance_of(const Size& row) {
  const auto fits = row.peak <= 0.9f * row.norm && row.norm < 1e18f;
  return fits ? row.norm : splat(__builtin_nanf(""));
}

// Finds the norm of each of b's rows, or NaN for one that rules integers out.
[[maybe_unused]] void balance(const FloatMatrix& b, Index depth, Index columns, float* norms) {
  if (b.layout == FloatMatrix::kRowMajor) {
    for (Index k = 0; k < depth; ++k) {
      norms[k] = balance_of(size_of({b.data + k * b.stride, nullptr, columns}))[0];
    }
    return;
  }
  constexpr Index kWidth = 1024, kBand = 4;  // so that reads run along memory
  for (Index first = 0; first < depth; first += kWidth) {
    const Index width = smaller(kWidth, depth - first);
    Floats peaks[kWidth / kN] = {}, squares[kWidth / kN] = {};
    for (Index band = 0; band < columns; band += kBand) {
      const Rows<const float> rows{b.data + band * b.stride + first, b.stride};
      for_each_vector<float>(width, [&](Index k, Index n) FASTRNN_INLINE_LAMBDA {
        Floats peak = peaks[k / kN], sum = squares[k / kN];
        FASTRNN_UNROLL
        for (Index i = 0; i < kBand; ++i) {
          const Floats x = band + i < columns ? load(rows[i] + k, n) : Floats{};
          peak = at_least(peak, magnitude(x)), sum += x * x;
        }
        peaks[k / kN] = peak, squares[k / kN] = sum;
      });
    }
    for (Index k = 0; k < width; k += kN) {
      store(norms + first + k, balance_of({peaks[k / kN], square_root(squares[k / kN])}),
            width - k);
    }
  }
}

// One block of depth of one strip. 8 bits serve only forward, where the weights are column-major.
template <class Format>
FASTRNN_INLINE void pack_strip(float* strip, const FloatMatrix& from, Index depth, Index columns,
                               const float* factors) {
  if (from.layout == FloatMatrix::kRowMajor) {
    return Columns({from.data, from.stride}, depth, columns, factors, factors)
        .round<Format>({strip, kN}, splat(1.f));
  }
  const Index elements = ceil_div(depth, Format::kPerElement);
  alignas(kCacheLine) float lines[kN * kLineStride];
  for (Index i = 0; i < columns; ++i) {
    round_line<Format, true>({from.data + i * from.stride, factors, depth},
                             lines + i * kLineStride);
  }
  pack<float>({strip, FloatMatrix::kStrips, kN}, {lines, FloatMatrix::kColumnMajor, kLineStride},
              elements + 1, columns);
  if constexpr (Format::kPerElement == 4) {
    Floats sums{};
    for (Index e = 0; e < elements; ++e) {
      sums = Format::multiply_add(sums, Floats(Ints{} + 0x01010101), load(strip + e * kN));
    }
    store(strip + (elements + 1) * kN, Format::as_floats(sums));
  }
}

template <class Format>
void pack_integers(const FloatMatrix& to, const FloatMatrix& from, Index depth, Index columns,
                   const float* norms) {
  for_each_depth_block<Format>(depth, [&](Index k, Index size, Index element) {
    alignas(kCacheLine) float factors[kDepthBlock * Format::kPerElement];
    for (Index j = 0; norms && j < size; j += kN) {
      store(factors + j, inverse_of(load(norms + k + j, size - j)));
    }
    for (Index n = 0; n < columns; n += kN) {
      pack_strip<Format>(to.from(0, n, kN).data + element * kN, from.from(k, n, kN), size,
                         smaller(kN, columns - n), norms ? factors : nullptr);
    }
  });
}

// A result that is mostly one term inherits the rounding of one weight, which is coarse if that
// weight is small. Those are the very units that a huge input leaves unsaturated, so such terms
// stay in float32.
class Outliers {
 public:
  // Rounds all of a row but its outliers.
  template <class Format>
  FASTRNN_INLINE void round(Line line, Index row, float* to) {
    alignas(kCacheLine) float rest[2 * kDepthBlock];
    Size size = size_of(line);
    for (int left = kMostInRow; left && is_dominated(size); --left) {
      Floats place{};
      for (Index k = 0; k < line.depth; k += kN) {
        const Floats x = line.at(k, line.depth - k);
        store(rest + k, x);
        place = magnitude(x) == size.peak ? lane_numbers<Floats>() + float(k) : place;
      }
      const Index at = Index(max_of(place)[0]);
      terms_[count_++] = {std::int32_t(row), std::int32_t(at)};
      rest[at] = 0;
      size = size_of(line = {rest, nullptr, line.depth});
    }
    round_line<Format>(line, size.int16_step(), Floats{}, to);
  }

  // The rows' block of depth starts at `first`.
  FASTRNN_INLINE void add(const IntegerProduct& job, Index first_row, Index first) const {
    const Unrounded& exact = job.exact;
    const Index stride = exact.matrix.layout == FloatMatrix::kRowMajor ? 1 : exact.matrix.stride;
    for (Index i = 0; i < count_; ++i) {
      const Index row = first_row + terms_[i].row, k = first + terms_[i].k;
      const float factor = job.a[row][k];
      for (int block = 0; block < exact.blocks; ++block) {
        const float* weights = exact.matrix.from(k, block * exact.pitch, kN).data;
        float* sums = job.c[row] + block * job.pitch;
        Index j = 0;
        for (; stride == 1 && j + kN <= exact.columns; j += kN) {
          store(sums + j, load(sums + j) + factor * load(weights + j));
        }
        for (; j < exact.columns; ++j) sums[j] += factor * weights[j * stride];
      }
    }
  }

 private:
  static constexpr int kMostInRow = 4;

  static FASTRNN_INLINE bool is_dominated(const Size& size) {
    return size.peak[0] > 0.6f * size.norm[0] || size.peak[0] == __builtin_inff();
  }

  struct {
    std::int32_t row, k;
  } terms_[kRoundedRows * kMostInRow];
  Index count_ = 0;
};

template <class Format>
void multiply_packed(const IntegerProduct& job) {
  alignas(kCacheLine) float rounded[kRoundedRows * kLineStride];
  const EvenParts row_blocks(job.rows, kRoundedRows);
  for_each_depth_block<Format>(job.depth, [&](Index k, Index depth, Index element) {
    for (Index i = 0, row = 0; row < job.rows; row += row_blocks[i++]) {
      const Index rows = row_blocks[i];
      Outliers outliers;
      for (Index r = 0; r < rows; ++r) {
        const Line line{job.a[row + r] + k, job.balance ? job.balance + k : nullptr, depth};
        if constexpr (Format::kPerElement == 2) {
          outliers.round<Format>(line, r, rounded + r * kLineStride);
        } else {
          round_line<Format, false>(line, rounded + r * kLineStride);
        }
      }
      CacheHints<float> hints = job.hints;
      for (int j = 0; j < job.blocks; ++j) {
        if (row + k + j) hints.next = hints.next_end;
        const Index n = (hints.descending ? job.blocks - 1 - j : j) * job.pitch;
        FloatMatrix b = job.b.from(0, n, kN);
        b.data += element * kN;
        const Product<float> block{rows,
                                   job.columns,
                                   depth,
                                   {rounded, kLineStride},
                                   b,
                                   job.c.from(row, n),
                                   (k ? job.c : job.addend).from(row, n),
                                   false,
                                   hints};
        const Index ahead = ceil_div(depth, Format::kPerElement) + kScaleElements;
        rows == 1 ? multiply_row<Format>(block)
                  : multiply_block<Format>(block, b.data + (k + depth < job.depth) * ahead * kN);
      }
      outliers.add(job, row, k);
    }
  });
}

// Packs the weights as it goes, a block at a time.
template <class Format>
__attribute__((noinline)) void multiply_unpacked(const Product<float>& job,
                                                 void (*exact)(const Product<float>&)) {
  constexpr Index kColumns = 192, kStrip = (kDepthBlock + kScaleElements + 1) * kN;
  alignas(kCacheLine) float strips[kColumns / kN * kStrip], norms[2 * kDepthBlock];
  const FloatMatrix packed{strips, FloatMatrix::kIntegers, kN, kStrip};
  const EvenParts parts(ceil_div(job.columns, kN), kColumns / kN);
  for_each_depth_block<Format>(job.depth, [&](Index k, Index depth, Index) {
    for (Index i = 0, n = 0; n < job.columns; n += parts[i++] * kN) {
      Product<float> block{job.rows,
                           smaller(parts[i] * kN, job.columns - n),
                           depth,
                           job.a.from(0, k),
                           job.b.from(k, n, kN),
                           job.c.from(0, n),
                           (k ? job.c : job.addend).from(0, n)};
      balance(block.b, depth, block.columns, norms);
      if (!is_balanced(norms, depth)) {
        exact(block);
        continue;
      }
      pack_integers<Format>(packed, block.b, depth, block.columns, norms);
      const Unrounded unrounded{block.b, block.columns};
      block.b = packed;
      multiply_packed<Format>({block, norms, unrounded});
    }
  });
}

}  // namespace
}  // namespace fastrnn::cpu
