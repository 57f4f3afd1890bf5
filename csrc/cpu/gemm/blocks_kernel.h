// Matrix products on one thread: the cache loops around the register tile.
#pragma once

#include "cpu/gemm/dots_kernel.h"
#include "cpu/gemm/pack_kernel.h"
#include "cpu/gemm/tile_kernel.h"
#include "cpu/simd/copy.h"

namespace fastrnn::cpu {
namespace {

// This many rows of a, kDepthBlock deep, stay in L2 while the panels pass.
constexpr Index kRowBlock = 384;
// A transposed a takes a cache line for each step of depth, and those must fit in L1 beside a
// panel. The widest vectors' panels do not fit there anyway.
constexpr Index kTransposedDepth = kVectorBytes < 64 ? kDepthBlock / 2 : kDepthBlock;
// Up to here, row-major weights are not reused enough to repay a copy.
constexpr Index kInPlaceRows = 12;
// Nor up to here, if they are read in slabs. The fewer the rows, the more they wait for memory,
// and the fewer streams it serves well.
constexpr Index kSlabRows = kRegisters == 32 ? kFewRows : 40;
constexpr Index kSlabDepth = 64, kThinSlabDepth = 16, kPageBytes = 4096;

// One row through weights much larger than L1 goes strip by strip: L2 delivers one sequential
// stream faster than several. Otherwise it goes in panels, several of which fit in L1.
constexpr Index kOneStreamBytes = 96 << 10, kRowPanelBytes = 16 << 10;
// From this depth on, fetching a tile's part of c in advance costs next to nothing. For a weight's
// gradient, which comes from memory, it pays much sooner.
constexpr Index kPrefetchDepth = 96, kSumPrefetchDepth = 16;

// How a format's tiles come by their panels of b: this is the way of Exact.
template <class Format>
struct Panels {
  template <class T>
  static FASTRNN_INLINE bool in_place(const Product<T>& job) {
    return job.b.layout <= Matrix<T>::kIntegers ||
           (job.b.layout == Matrix<T>::kRowMajor && job.rows <= kInPlaceRows &&
            job.columns % kLanes<T> == 0);
  }

  template <class T>
  static FASTRNN_INLINE void pack(const Matrix<T>& to, const Matrix<T>& from, Index depth,
                                  Index columns) {
    cpu::pack(to, from, depth, columns);
  }
};

// Cuts `total` into the fewest parts of at most `limit`, as equal as possible: 25 rows run faster
// as five tiles of 5 than as four of 6 and one of 1.
struct EvenParts {
  Index size, longer;  // the first `longer` parts have one more

  FASTRNN_INLINE EvenParts(Index total, Index limit) : size(smaller(total, limit)), longer(0) {
    if (total <= limit || total % limit == 0) return;
    const Index parts = ceil_div(total, limit);
    size = total / parts;
    longer = total % parts;
  }
  FASTRNN_INLINE Index operator[](Index part) const { return size + (part < longer); }
};

// With 16 registers, five or six rows fill one tile of two vectors better than two tiles of three.
template <class Format>
FASTRNN_INLINE int panel_vectors(Index rows) {
  const bool fit_one_tile = tile_rows<Format>(3) < rows && rows <= tile_rows<Format>(2);
  return kTileVectors<Format> == 3 && fit_one_tile ? 2 : kTileVectors<Format>;
}

// Fetches `runs` runs of `length` elements into L2.
template <class T>
FASTRNN_INLINE void prefetch(Rows<const T> memory, Index runs, Index length) {
  for (Index run = 0; run < runs; ++run) {
    for (Index j = 0; j < length; j += kCacheLine / sizeof(T))
      __builtin_prefetch(memory[run] + j, 0, 2);
  }
}

// A product of at most kDepthBlock elements in depth, panel by panel. `following` is the b of the
// block after this one.
template <class Format, class T>
FASTRNN_INLINE void multiply_block(const Product<T>& job, const T* following) {
  constexpr Index kN = kLanes<T>;
  constexpr Index kBufferStrip = (kDepthBlock + 1) * kN;
  constexpr int kVectors = kTileVectors<Format>;
  alignas(kCacheLine) T buffer[kVectors * kBufferStrip];
  const bool in_place = Panels<Format>::in_place(job);
  const Index strip_stride = job.b.layout <= Matrix<T>::kPairs ? job.b.strip_stride : kN;
  Tile<T> tile;
  tile.depth = ceil_div(job.depth, Format::kPerElement);
  tile.a_row_stride = job.transposed ? 1 : job.a.stride;
  tile.a_depth_stride = job.transposed ? job.a.stride : 1;
  tile.b_depth_stride = in_place ? job.b.stride : kN;
  tile.b_strip_stride = in_place ? strip_stride : kBufferStrip;

  const T* next = job.hints.next;
  const Index all_vectors = ceil_div(job.columns, kN);
  const EvenParts panels(
      all_vectors, job.rows == 1 && in_place ? kSingleRowVectors : panel_vectors<Format>(job.rows));
  for (Index panel = 0, n = 0; n < job.columns; ++panel) {
    const Index vectors = panels[panel], columns = smaller(vectors * kN, job.columns - n);
    const Matrix<T> source = job.b.from(0, n, kN);
    if (!in_place) {
      Panels<Format>::pack(Matrix<T>{buffer, Matrix<T>::kStrips, kN, kBufferStrip}, source,
                           job.depth, columns);
    }
    tile.b = in_place ? source.data : buffer;
    tile.last_lanes = columns - (vectors - 1) * kN;
    const T* upcoming =
        n + columns == job.columns ? following : job.b.from(0, n + columns, kN).data;

    const EvenParts tiles(job.rows, tile_rows<Format>(vectors));
    for (Index i = 0, r = 0; r < job.rows; r += tiles[i++]) {
      tile.a = job.a.data + r * tile.a_row_stride;
      tile.upcoming = in_place && i < kVectors ? upcoming + i * strip_stride : tile.b;
      if (next < job.hints.next_end) {
        tile.upcoming = next;
        next += tile.depth * tile.b_depth_stride;
      }
      tile.c = job.c.from(r, n);
      tile.addend = job.addend.from(r, n);
      if (job.transposed && tile.depth >= kSumPrefetchDepth) {
        // The next tile's part of c. Rows need not be aligned, so a panel may end in one more line,
        // which is then the first of the next.
        constexpr Index kRest = kCacheLine / sizeof(T) - 1;
        const bool is_last = r + tiles[i] == job.rows;
        const Index first = is_last ? n + columns : n, skipped = first ? kRest : 0;
        const Rows<T> ahead = job.c.from(is_last ? 0 : r + tiles[i], first + skipped);
        prefetch<T>({ahead.data, ahead.stride}, tiles[0], columns + kRest - skipped);
      } else if (tile.depth >= kPrefetchDepth && job.rows > kInPlaceRows) {
        prefetch<T>({tile.c.data, tile.c.stride}, tiles[i], columns);
      }
      if (!in_place) {
        // Each tile fetches its share of what the next panel will be packed from.
        const bool by_column = job.b.layout == Matrix<T>::kColumnMajor;
        const Index runs = by_column ? columns : job.depth, first = runs * r / job.rows;
        prefetch<T>({upcoming + first * job.b.stride, job.b.stride},
                    runs * (r + tiles[i]) / job.rows - first, by_column ? job.depth : columns);
      }
      kTiles<Format, T>.at[vectors - 1][tiles[i] - 1](tile);
    }
    n += columns;
  }
}

// Calls visit(block, following) for blocks of at most max_rows rows and kDepthBlock elements.
template <class Format, class T, class Visit>
FASTRNN_INLINE void for_each_block(const Product<T>& job, Index max_rows, Visit visit) {
  const EvenParts row_blocks(job.rows, max_rows);
  const EvenParts depth_blocks(ceil_div(job.depth, Format::kPerElement),
                               job.transposed ? kTransposedDepth : kDepthBlock);
  for (Index i = 0, row = 0; row < job.rows; row += row_blocks[i++]) {
    for (Index j = 0, k = 0, end; k < job.depth; k = end) {
      end = smaller(job.depth, k + depth_blocks[j++] * Format::kPerElement);
      visit(Product<T>{row_blocks[i], job.columns, end - k,
                       job.transposed ? job.a.from(k, row) : job.a.from(row, k),
                       job.b.from(k, 0, kLanes<T>), job.c.from(row),
                       (k == 0 ? job.addend : job.c).from(row), job.transposed,
                       row + k == 0 ? job.hints : CacheHints<T>{}},
            job.b.from(end < job.depth ? end : 0, 0, kLanes<T>).data);
    }
  }
}

// One row through packed weights: nothing is reused, so there is nothing to block for.
template <class Format, class T>
FASTRNN_INLINE void multiply_row(const Product<T>& job) {
  const Index depth = ceil_div(job.depth, Format::kPerElement);
  const Index strips = ceil_div(job.columns, kLanes<T>), strip_bytes = depth * kVectorBytes;
  const Index bytes =
      larger(strips * strip_bytes, job.hints.weights * sizeof(T) / Format::kPerElement);
  // Going backwards breaks the stream, which only pays if the weights slightly overflow a cache.
  const bool descending =
      job.hints.descending && (bytes <= kOneStreamBytes || bytes > kCachedBytes);
  const int shift = bytes > kOneStreamBytes             ? 0
                    : 4 * strip_bytes <= kRowPanelBytes ? 2
                                                        : 2 * strip_bytes <= kRowPanelBytes;
  Tile<T> tile{depth, job.a.data, 0, 1, nullptr, job.b.stride, job.b.strip_stride};
  for (Index i = 0, last = (strips - 1) >> shift; i <= last; ++i) {
    const Index first = (descending ? last - i : i) << shift;
    const Index vectors = smaller(1 << shift, strips - first);
    tile.b = job.b.data + first * job.b.strip_stride;
    tile.c.data = job.c.data + first * kLanes<T>;
    tile.addend = job.addend.from(0, first * kLanes<T>);
    tile.last_lanes = job.columns - (first + vectors - 1) * kLanes<T>;
    kTiles<Format, T>.at[vectors - 1][0](tile);
  }
}

// Row-major weights in whole vectors, where they lie: a thin slab at a time, whose rows are each
// read from start to end. A deep panel of them would take a page, and the same cache set, at every
// step.
template <class T>
void multiply_by_slabs(const Product<T>& job, Index slab_depth) {
  constexpr Index kN = kLanes<T>;
  const EvenParts panels(job.columns / kN, kTileVectors<>), tiles(job.rows, tile_rows(panels[0]));
  Tile<T> tile{0, nullptr, job.a.stride, 1, nullptr, job.b.stride, kN, nullptr, {}, {}, kN};
  for (Index k = 0; k < job.depth; k += slab_depth) {
    tile.depth = smaller(slab_depth, job.depth - k);
    for (Index panel = 0, n = 0, end; n < job.columns; n = end, ++panel) {
      end = n + panels[panel] * kN;
      tile.b = job.b.from(k, n, kN).data;
      const T* upcoming = end < job.columns
                              ? tile.b + (end - n)
                              : job.b.from(smaller(k + slab_depth, job.depth - 1), 0, kN).data;
      for (Index i = 0, r = 0; r < job.rows; r += tiles[i++]) {
        tile.a = job.a[r] + k;
        tile.upcoming = upcoming + (i % 2 * 2 + i / 2 % 2) * kN;  // a line brings its neighbour
        tile.c = job.c.from(r, n);
        tile.addend = k ? tile.c : job.addend.from(r, n);
        kTiles<Exact, T>.at[panels[panel] - 1][tiles[i] - 1](tile);
      }
    }
  }
}

template <class T>
__attribute__((noinline)) void multiply_blocks(const Product<T>& job) {
  if (suits_dots(job)) return dots<kDTypeOf<T>>(job);
  if (job.b.layout == Matrix<T>::kRowMajor && !job.transposed && job.rows <= kSlabRows) {
    // A last, partial vector cannot be read in place; the columns before it can.
    const Index whole = job.columns / kLanes<T> * kLanes<T>;
    if (0 < whole && whole < job.columns) {
      multiply_blocks<T>({job.rows, whole, job.depth, job.a, job.b, job.c, job.addend});
      return multiply_blocks<T>({job.rows, job.columns - whole, job.depth, job.a,
                                 job.b.from(0, whole, kLanes<T>), job.c.from(0, whole),
                                 job.addend.from(0, whole)});
    }
    if (whole && job.rows > kInPlaceRows) return multiply_by_slabs(job, kSlabDepth);
    if (whole && job.rows > 1 && job.b.stride * Index(sizeof(T)) >= kPageBytes)
      return multiply_by_slabs(job, kThinSlabDepth);
  }
  for_each_block<Exact>(job, kRowBlock,
                        [](const Product<T>& block, const T* following)
                            FASTRNN_INLINE_LAMBDA { multiply_block<Exact>(block, following); });
}

template <class T>
void multiply(const Product<T>& job) {
  if (job.transposed || job.b.layout != Matrix<T>::kStrips) return multiply_blocks(job);
  // The steps of a narrow layer on a few rows are one tile, and shorter than the loops around it.
  const Index vectors = ceil_div(job.columns, kLanes<T>);
  if (vectors <= kTileVectors<> && job.rows <= tile_rows(kTileVectors<>) &&
      job.depth < kPrefetchDepth && job.rows > 0 && vectors > 0) {
    return kTiles<Exact, T>.at[vectors - 1][job.rows - 1](
        {job.depth, job.a.data, job.a.stride, 1, job.b.data, job.b.stride, job.b.strip_stride,
         job.hints.next ? job.hints.next : job.b.data, job.c, job.addend,
         job.columns - (vectors - 1) * kLanes<T>});
  }
  job.rows == 1 ? multiply_row<Exact>(job) : multiply_blocks(job);
}

}  // namespace
}  // namespace fastrnn::cpu
