// The register tile: a few rows by a few vectors of a product. It knows no cell and no cache.
#pragma once

#include "cpu/runtime/kernels.h"
#include "cpu/simd/vector.h"

namespace fastrnn::cpu {
namespace {

// Two multiply-add units with a latency of four cycles need this many independent sums.
constexpr int kSumsInFlight = 8;
constexpr int kMaxTileRows = 8;  // each row of a takes an address register
constexpr int kSingleRowVectors = kSumsInFlight;

// Products in the operands' own precision. Other number formats override what differs.
struct Exact {
  static constexpr Index kPerElement = 1;    // steps of depth in one element of an operand
  static constexpr int kSpareRegisters = 0;  // that multiply_add needs

  template <class V>
  static FASTRNN_INLINE V multiply_add(V sum, V a, V b) {
    return sum + a * b;
  }
  template <class V>
  static FASTRNN_INLINE V add(V sum, V other) {
    return sum + other;
  }
  // What a finished sum stands for. The operands start after their last element.
  template <class V, class T>
  static FASTRNN_INLINE V value(V sum, Rows<const T>, Rows<const T>) {
    return sum;
  }
};

template <class Format = Exact>
constexpr int kTileVectors = kRegisters == 32                             ? 4
                             : kRegisters - Format::kSpareRegisters == 16 ? 3
                                                                          : 2;

// Beside the sums, registers hold one vector of b per strip and one element of a.
template <class Format = Exact>
constexpr int tile_rows(int vectors) {
  const int room = kRegisters - Format::kSpareRegisters - vectors - 1;
  return vectors > kTileVectors<Format> ? 1 : smaller(kMaxTileRows, room / vectors);
}

template <class T>
struct Tile {
  Index depth;
  const T* a;
  Index a_row_stride, a_depth_stride;
  const T* b;
  Index b_depth_stride, b_strip_stride;
  const T* upcoming;  // a strip, strided like b's, to fetch into the cache meanwhile
  Rows<T> c, addend;
  Index last_lanes;  // columns in the last vector
};

template <class Format, class T, int kRows, int kVectors>
void multiply_tile(const Tile<T>& tile) {
  // Small tiles keep several sets of sums, which take turns along the depth.
  constexpr int kSets = larger(1, kSumsInFlight / (kRows * kVectors));
  Vec<T> sums[kSets][kRows][kVectors] = {};
  const T *a = tile.a, *b = tile.b, *upcoming = tile.upcoming;
  const Index a_row = tile.a_row_stride, b_strip = tile.b_strip_stride;

  const auto run = [&](Index a_step, Index b_step) FASTRNN_INLINE_LAMBDA {
    const auto accumulate = [&](int set) FASTRNN_INLINE_LAMBDA {
      Vec<T> columns[kVectors];
      FASTRNN_UNROLL
      for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * b_strip);
      // Tiles of few rows are short of load slots, not of time to hide a miss in.
      if constexpr (kRows > 2) __builtin_prefetch(upcoming, 0, 2);
      FASTRNN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec<T> factor = splat(a[r * a_row]);
        FASTRNN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[set][r][v] = Format::multiply_add(sums[set][r][v], factor, columns[v]);
        }
      }
      a += a_step;
      b += b_step;
      upcoming += b_step;
    };
    Index left = tile.depth;
    for (; left >= kSets; left -= kSets) {
      FASTRNN_UNROLL
      for (int set = 0; set < kSets; ++set) accumulate(set);
    }
    FASTRNN_UNROLL
    for (int set = 0; set < kSets - 1; ++set) {
      if (set < left) accumulate(set);
    }
  };
  // With few multiply-adds for each step of the pointers, constant steps are worth a second loop.
  if (kSets > 1 && tile.a_depth_stride == 1 && tile.b_depth_stride == kLanes<T>) {
    run(1, kLanes<T>);
  } else {
    run(tile.a_depth_stride, tile.b_depth_stride);
  }
  FASTRNN_UNROLL
  for (int set = kSets - 1; set > 0; --set) {
    FASTRNN_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vec<T>& sum = sums[(set - 1) / 2][i / kVectors][i % kVectors];
      sum = Format::add(sum, sums[set][i / kVectors][i % kVectors]);
    }
  }

  // The addend comes last, so long sums are formed block by block, which keeps their error small.
  const auto finish = [&](bool add, Index last_lanes) FASTRNN_INLINE_LAMBDA {
    Rows<T> c = tile.c, addend = tile.addend;
    FASTRNN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Without this, GCC works out every address ahead of the branches below, and spills them.
      asm volatile("" : "+r"(c.data), "+r"(addend.data));
      FASTRNN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Index n = v + 1 < kVectors ? kLanes<T> : last_lanes;
        Vec<T> sum = Format::value(sums[0][r][v], Rows<const T>{a + r * a_row, tile.a_depth_stride},
                                   Rows<const T>{b + v * b_strip, kLanes<T>});
        if (add) sum += load(addend.data + v * kLanes<T>, n);
        store(c.data + v * kLanes<T>, sum, n);
      }
      c.data += c.stride;
      if (add) addend.data += addend.stride;
    }
  };
  if (tile.last_lanes < kLanes<T>) {
    finish(bool(tile.addend), tile.last_lanes);
  } else if (tile.addend) {
    finish(true, kLanes<T>);
  } else {
    finish(false, kLanes<T>);
  }
}

// kTiles<Format, T>.at[vectors - 1][rows - 1], for the shapes that fit the registers.
template <class Format, class T>
struct TileTable {
  void (*at[kSingleRowVectors][kMaxTileRows])(const Tile<T>&) = {};

  template <int kShape = 0>
  constexpr void fill() {
    constexpr int kVectors = kShape / kMaxTileRows + 1, kRows = kShape % kMaxTileRows + 1;
    if constexpr (kRows <= tile_rows<Format>(kVectors)) {
      at[kVectors - 1][kRows - 1] = multiply_tile<Format, T, kRows, kVectors>;
    }
    if constexpr (kShape + 1 < kSingleRowVectors * kMaxTileRows) fill<kShape + 1>();
  }
  constexpr TileTable() { fill(); }
};

template <class Format, class T>
constexpr TileTable<Format, T> kTiles;

}  // namespace
}  // namespace fastrnn::cpu
