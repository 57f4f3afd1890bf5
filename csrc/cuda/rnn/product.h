// A block's recurrent product, on weights that stay in its registers and shared memory.
//
// Lane 4g + t of a warp takes outputs 4g to 4g + 3 of a chunk, and the inputs in its t-th sixteen
// bytes. That is not the order in which mma numbers rows and inputs, but any order will do that
// the weights, the operand and the results agree on, and in this one every access is a vector.
#pragma once

#include <type_traits>

#include "cuda/runtime/math.h"
#include "cuda/runtime/plan.h"

namespace fastrnn::cuda {

// A lane's share of a chunk. Each vector is one A operand of mma.
struct Fragments {
  Words vectors[4];

  // Which of the lane's outputs, and which word of its inputs, word `i` of vector `v` belongs to.
  static FASTRNN_INLINE constexpr int output_of(int v, int i) { return (v & 2) + (i & 1); }
  static FASTRNN_INLINE constexpr int word_of(int v, int i) { return 2 * (v & 1) + i / 2; }

  static FASTRNN_DEVICE Fragments load(const Words* lane_first) {
    return {{lane_first[0], lane_first[kWarp], lane_first[2 * kWarp], lane_first[3 * kWarp]}};
  }
};

// Each arithmetic is the running sums of one tile for kRows batch rows. `finish` calls
// emit(row, sums) with the sums of the lane's four outputs, for the rows that fall to the lane.

template <Arithmetic kKind>
struct FmaSums {
  static constexpr int kRows = rows_at_once(kKind);
  using Element = float;
  using Stored = float;
  using Operand = Values<Floats, kRows>;
  Floats sums[kRows] = {};

  static FASTRNN_DEVICE Element encode(float x) { return x; }
  static FASTRNN_DEVICE int first_row(int) { return 0; }

  static FASTRNN_DEVICE Operand load(int at, int stride) {
    Operand operand;
    FASTRNN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      operand[row] = in_shared<Floats>(at + row * stride);
    }
    return operand;
  }

  FASTRNN_DEVICE void add(const Fragments& weights, const Operand& operand) {
    FASTRNN_UNROLL
    for (int k = 0; k < 16; ++k) {
      const int v = k / 4, i = k % 4;
      FASTRNN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        sums[row][Fragments::output_of(v, i)] +=
            bits_as<float>(weights.vectors[v][i]) * operand[row][Fragments::word_of(v, i)];
      }
    }
  }

  // A lane keeps one of two sums and gives the other to the lane `mask` away, which does likewise.
  static FASTRNN_DEVICE float trade(float low, float high, int lane, int mask) {
    const bool keeps_high = lane & mask;
    return (keeps_high ? high : low) + shuffle_xor(keeps_high ? low : high, mask);
  }

  template <class Emit>
  FASTRNN_DEVICE void finish(int lane, const Emit& emit) const {
    Floats total;
    FASTRNN_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kRows == 1) {
        total[i] = sum_lanes(sums[0][i], 4);
      } else {
        const float even = trade(sums[0][i], sums[2][i], lane, 2);
        total[i] = trade(even, trade(sums[1][i], sums[3][i], lane, 2), lane, 1);
      }
    }
    if ((lane & 3) < kRows) emit(kRows == 1 ? 0 : lane & 3, total);
  }
};

template <Arithmetic kKind>
struct MmaSums {
  static constexpr int kRows = rows_at_once(kKind);
  static constexpr bool kIsTf32 = kKind == Arithmetic::kTf32,
                        kIsFp16 = kKind == Arithmetic::kAllFp16;
  using Narrow = std::conditional_t<kIsFp16, Half, BFloat16>;
  using Element = std::conditional_t<kIsTf32, std::uint32_t, Narrow>;
  using Stored = std::conditional_t<kKind >= Arithmetic::kAllBf16, Narrow, float>;
  using Operand = Words;
  Floats sums[4] = {};  // one for each vector of a chunk, so that no mma waits for another

  static FASTRNN_DEVICE Element encode(float x) {
    if constexpr (kIsTf32) {
      return to_tf32(x);
    } else {
      return narrowed<Narrow>(x);
    }
  }
  static FASTRNN_DEVICE int first_row(int lane) { return lane >> 2; }

  static FASTRNN_DEVICE Operand load(int at, int) { return in_shared<Words>(at); }

  FASTRNN_DEVICE void add(const Fragments& weights, const Operand& operand) {
    FASTRNN_UNROLL
    for (int v = 0; v < 4; ++v) {
      const int word = Fragments::word_of(v, 0);
      if constexpr (kIsTf32) {
        mma_tf32(sums[v], weights.vectors[v], operand[word], operand[word + 1]);
      } else if constexpr (kIsFp16) {
        mma_fp16(sums[v], weights.vectors[v], operand[word], operand[word + 1]);
      } else {
        mma_bf16(sums[v], weights.vectors[v], operand[word], operand[word + 1]);
      }
    }
  }

  template <class Emit>
  FASTRNN_DEVICE void finish(int lane, const Emit& emit) const {
    FASTRNN_UNROLL
    for (int i = 0; i < 2; ++i) {
      emit(2 * (lane & 3) + i, Floats{{sums[0][i] + sums[1][i], sums[0][i + 2] + sums[1][i + 2],
                                       sums[2][i] + sums[3][i], sums[2][i + 2] + sums[3][i + 2]}});
    }
  }
};

// Calls visit(Sums{}) with the type for this arithmetic.
template <class Visitor>
auto visit_arithmetic(Arithmetic arithmetic, Visitor visit) {
  switch (arithmetic) {
    case Arithmetic::kFmaOneRow:
      return visit(FmaSums<Arithmetic::kFmaOneRow>{});
    case Arithmetic::kFmaFourRows:
      return visit(FmaSums<Arithmetic::kFmaFourRows>{});
    case Arithmetic::kTf32:
      return visit(MmaSums<Arithmetic::kTf32>{});
    case Arithmetic::kBf16:
      return visit(MmaSums<Arithmetic::kBf16>{});
    case Arithmetic::kAllBf16:
      return visit(MmaSums<Arithmetic::kAllBf16>{});
    default:
      return visit(MmaSums<Arithmetic::kAllFp16>{});
  }
}

// Where a warp works. Its chunks run through one part of a tile, then that part of its next tile.
struct WarpShare {
  int first_tile, part;

  FASTRNN_INLINE WarpShare(const Plan& plan, int warp)
      : first_tile(warp % plan.tile_warps), part(warp / plan.tile_warps) {}
};

// Vector `index` of a slice's packed weights, which are [warp,chunk,4,lane]. Padding is zero. A
// unit's gates are neighbours, so that its thread reads or writes them in one access.
template <class Sums>
FASTRNN_DEVICE Words pack_vector(const Plan& plan, Dense weight_hh, int slice, int index) {
  using Packed = Vector<typename Sums::Element>;
  constexpr int kPerWord = Packed::kSize / 4;
  const int lane = index % kWarp, v = index / kWarp % 4;
  const int chunk = index / kChunkVectors % plan.chunks;
  const WarpShare share(plan, index / kChunkVectors / plan.chunks);
  const int tile = share.first_tile + chunk / plan.depth * plan.tile_warps;
  const int first_word = (share.part * plan.depth + chunk % plan.depth) * 16 + lane % 4 * 4;

  Packed packed;
  FASTRNN_UNROLL
  for (int e = 0; e < Packed::kSize; ++e) {
    const int i = e / kPerWord;
    const int output = tile * kChunkOutputs + lane / 4 * 4 + Fragments::output_of(v, i);
    const int input = (first_word + Fragments::word_of(v, i)) * kPerWord + e % kPerWord;
    const bool forward = plan.pass == PassKind::kForward;
    const int gate = forward ? output : input, column = forward ? input : output;
    const int block = gate % plan.gates, own = gate / plan.gates, unit = slice * plan.units + own;
    const bool exists = own < plan.units && unit < plan.hidden && column < plan.hidden;
    const Index at = Index(block * plan.hidden + unit) * plan.hidden + column;
    packed[e] = Sums::encode(exists ? read_element<float>(weight_hh.data, weight_hh.dtype, at) : 0);
  }
  return bits_as<Words>(packed);
}

// With kUnrolls, the commonest depths get code of their own, which needs few branches.
template <class Sums, bool kUnrolls>
class BlockProduct {
 public:
  const int part;  // this warp's

  // A lane reads back only what it copies to shared memory itself, so this needs no barrier.
  FASTRNN_DEVICE BlockProduct(const Plan& plan, const Words* packed)
      : BlockProduct(plan, WarpShare(plan, thread_index() / kWarp)) {
    packed += thread_index() / kWarp * chunks_ * kChunkVectors + lane_;
    FASTRNN_UNROLL
    for (int chunk = 0; chunk < kChunksInRegisters; ++chunk) {
      held_[chunk] =
          chunk < chunks_ ? Fragments::load(packed + chunk * kChunkVectors) : Fragments{};
    }
    packed += kChunksInRegisters * kChunkVectors;
    for (int i = 0; i < (chunks_ - kChunksInRegisters) * kChunkVectors; i += kWarp) {
      (&in_shared<Words>(spilled_))[i] = packed[i];
    }
  }

  // Calls emit(exists, row, output, sums) with this part's terms of outputs `output` to `output`
  // + 3.
  template <class Emit>
  FASTRNN_DEVICE void multiply(int operand, const Emit& emit) const {
    if (kHasOwnDepths && held_depth_ == 4) return multiply_held<4>(operand, emit);
    if (kHasOwnDepths && held_depth_ == 8) return multiply_held<8>(operand, emit);
    if (kHasOwnDepths && held_depth_ == 2) return multiply_held<2>(operand, emit);
    if (chunks_ == 0) return;
    int first = 0;
    FASTRNN_NO_UNROLL
    do multiply_rows(operand, first, emit);
    while ((first += Sums::kRows) < rows_);
  }

 private:
  using Operands = Values<typename Sums::Operand, kRunChunks>;
  static constexpr int kRunBytes = kRunChunks * kChunkBytes;
  // Four rows of multiply-adds leave no registers for it, and hide a load anyway.
  static constexpr bool kLoadsAhead = sizeof(typename Sums::Operand) == sizeof(Words);
  static constexpr bool kHasOwnDepths = kUnrolls && kLoadsAhead;

  FASTRNN_DEVICE BlockProduct(const Plan& plan, WarpShare share)
      : part(share.part),
        lane_(pinned(thread_index() % kWarp)),
        chunks_(uniform(share.part < plan.parts ? plan.chunks : 0)),
        held_depth_(uniform(
            chunks_ && chunks_ <= kChunksInRegisters && plan.rows <= Sums::kRows ? plan.depth : 0)),
        rows_(uniform(plan.rows)),
        stride_(uniform(plan.operand_stride)),
        part_bytes_(uniform(plan.depth * kChunkBytes)),
        outputs_(uniform(plan.outputs)),
        tile_stride_(uniform(plan.tile_warps * kChunkOutputs)),
        first_input_(pinned(share.part * part_bytes_ + lane_ % 4 * 16 + row_of(0) * stride_)),
        first_output_(pinned(share.first_tile * kChunkOutputs + lane_ / 4 * 4)),
        spilled_(pinned(shared_address(
            (thread_index() / kWarp * (chunks_ - kChunksInRegisters) * kChunkVectors + lane_) *
            16))) {}

  // Tensor cores take the last row again in the place of those that are missing.
  FASTRNN_DEVICE int row_of(int first) const {
    return minimum(first + Sums::first_row(lane_), rows_ - 1);
  }

  template <class Emit>
  FASTRNN_DEVICE void finish(const Sums& sums, int first, int output, const Emit& emit) const {
    sums.finish(lane_, [&](int row, const Floats& terms) FASTRNN_ALWAYS_INLINE {
      emit((first + row < rows_) & (output < outputs_), first + row, output, terms);
    });
  }

  // For one pass over weights that are all in registers.
  template <int kDepth, class Emit>
  FASTRNN_DEVICE void multiply_held(int operand, const Emit& emit) const {
    typename Sums::Operand inputs[kDepth];
    FASTRNN_UNROLL
    for (int i = 0; i < kDepth; ++i)
      inputs[i] = Sums::load(operand + first_input_ + i * kChunkBytes, stride_);
    FASTRNN_UNROLL
    for (int tile = 0; tile < kChunksInRegisters / kDepth; ++tile) {
      if (tile && tile * kDepth == chunks_) break;
      Sums sums;
      FASTRNN_UNROLL
      for (int i = 0; i < kDepth; ++i) sums.add(held_[tile * kDepth + i], inputs[i]);
      finish(sums, 0, first_output_ + tile * tile_stride_, emit);
    }
  }

  template <class Emit>
  FASTRNN_DEVICE void multiply_rows(int operand, int first, const Emit& emit) const {
    operand += first_input_ + (row_of(first) - row_of(0)) * stride_;
    int offset = 0, output = first_output_;
    Sums sums;
    Operands next;
    if (kLoadsAhead) next = load(operand);

    // Returns whether it ends a tile.
    const auto run = [&](int chunk, const auto& weights_of) FASTRNN_ALWAYS_INLINE {
      const Operands now = kLoadsAhead ? next : load(operand + offset);
      if ((offset += kRunBytes) == part_bytes_) offset = 0;
      if (kLoadsAhead) next = load(operand + offset);
      FASTRNN_UNROLL
      for (int i = 0; i < kRunChunks; ++i) sums.add(weights_of(chunk + i), now[i]);
      return offset == 0;
    };
    const auto finish_tile = [&]() FASTRNN_ALWAYS_INLINE {
      finish(sums, first, output, emit);
      sums = {};
      output += tile_stride_;
    };
    const auto from_shared = [&](int i) {
      return Fragments::load(&in_shared<Words>(spilled_) +
                             (i - kChunksInRegisters) * kChunkVectors);
    };

    FASTRNN_UNROLL
    for (int chunk = 0; chunk < kChunksInRegisters; chunk += kRunChunks) {
      if (!run(chunk, [&](int i) -> const Fragments& { return held_[i]; })) continue;
      if (chunk + kRunChunks == chunks_) goto last_tile;
      finish_tile();
    }
    FASTRNN_NO_UNROLL
    for (int chunk = kChunksInRegisters;; chunk += kRunChunks) {
      if (!run(chunk, from_shared)) continue;
      if (chunk + kRunChunks == chunks_) break;
      finish_tile();
    }
  last_tile:  // with a flag in place of the jump, every tile's end would select its sums by it
    finish_tile();
  }

  FASTRNN_DEVICE Operands load(int at) const {
    Operands operands;
    FASTRNN_UNROLL
    for (int i = 0; i < kRunChunks; ++i) operands[i] = Sums::load(at + i * kChunkBytes, stride_);
    return operands;
  }

  const int lane_, chunks_, held_depth_, rows_, stride_, part_bytes_, outputs_, tile_stride_;
  const int first_input_, first_output_, spilled_;
  Fragments held_[kChunksInRegisters];
};

}  // namespace fastrnn::cuda
