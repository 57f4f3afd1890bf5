// Between the caller's arrays, of any float type, and the back end's own.
#pragma once

#include "core/mask.h"
#include "cuda/rnn/timeline.h"
#include "cuda/runtime/math.h"

namespace fastrnn::cuda {

// An element's factor in a mask.
template <class T>
FASTRNN_DEVICE T factor_of(const MaskRule& rule, std::uint64_t key, int column) {
  return RandomMask::bits(key, std::uint32_t(column)) >= rule.threshold ? T(rule.scale) : 0;
}

// to = from, or to += from, at every position. Padded steps count as zeros.
template <class T>
struct CopyPositions {
  static constexpr int kEach = 4;  // a thread's loads in flight
  Timeline timeline;
  Sequence to, from;
  int width;
  bool add = false;
  MaskRule dropout = {};
  const std::uint64_t* seed = nullptr;  // on the device, where a graph's replay may change it
  int layer = 0, first_column = 0;

  void run(const Call& call) const { for_each(call, timeline.count, spacing(), *this); }

  FASTRNN_INLINE int spacing() const { return (width + kEach - 1) / kEach; }

  FASTRNN_DEVICE void operator()(Index at, int first) const {
    const Position place = timeline.places[at];
    const auto start_of = [&](const Sequence& array) {
      return array.order == Sequence::kGrid
                 ? place.row * array.row_stride + place.step * array.step_stride
                 : at * array.row_stride;
    };
    const int flag = timeline.flags[at];
    const Index source = start_of(from), target = start_of(to);
    T values[kEach];
    visit_stored<T>(from.dtype, [&](auto stored) {
      const auto* row = static_cast<const decltype(stored)*>(from.data) + source;
      FASTRNN_UNROLL
      for (int i = 0; i < kEach; ++i)
        values[i] = widen(row[minimum(first + i * spacing(), width - 1)]);
    });
    const std::uint64_t key =
        dropout.active() ? RandomMask(dropout, *seed, layer).key(place.row, place.step) : 0;
    FASTRNN_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int column = first + i * spacing();
      if (column >= width) break;
      T value = values[i];
      if (dropout.active()) value *= factor_of<T>(dropout, key, first_column + column);
      value = flag & kInvalid ? not_a_number<T>() : flag & kLive ? value : 0;
      if (add) value += read_element<T>(to.data, to.dtype, target + column);
      write_element(to.data, to.dtype, target + column, value);
    }
  }
};

// Several states of every sweep, between the caller's arrays and [L*D,B,width] in the order of the
// ranks.
template <class T>
struct CopyStates {
  struct State {
    T* own;
    Dense given, last;  // `last` is the top layer's h, with its directions side by side
    int width;          // 0 if the cell has fewer states
  };

  Describe describe;
  bool loads;       // or stores
  bool at_initial;  // this is the end at which the forward pass starts
  int directions, sweeps, widest;
  bool reverse;
  State each[kMaxCellStates] = {};
  bool describes = false;  // that saves a short call a launch

  void run(const Call& call) const {
    const Index elements = checked_product(lines(), widest);
    for_each(call, larger(elements, describes ? describe.threads() : 0), 1, *this);
  }

  FASTRNN_INLINE Index lines() const { return Index(sweeps) * describe.timeline.batch; }

  FASTRNN_DEVICE void operator()(Index i, int) const {
    if (describes && i < describe.threads()) describe(int(i));
    const Index line = i / widest;
    const int column = int(i % widest);
    FASTRNN_NO_UNROLL
    for (const State& state : each) {
      if (line < lines() && column < state.width) copy(state, line, column);
    }
  }

  FASTRNN_DEVICE void copy(const State& state, Index line, int column) const {
    const auto& [own, given, last, width] = state;
    const Timeline& timeline = describe.timeline;
    const int sweep = int(line / timeline.batch), rank = int(line % timeline.batch);
    const Index row = timeline.row_of(rank), direction = sweep % directions;
    const Index at = (sweep * Index(timeline.batch) + row) * width + column;
    const Index in_last = (row * directions + direction) * width + column;
    const bool has_last = last && sweep >= sweeps - directions;
    // A reversed sweep ends at the first step, so a reset there drops nothing.
    const bool dropped = at_initial && !reverse && direction == 0 && describe.drops_initial(rank);
    T& value = own[line * width + column];
    if (loads) {
      value = given && !dropped ? read_element<T>(given.data, given.dtype, at) : 0;
      if (has_last) value += read_element<T>(last.data, last.dtype, in_last);
    } else {
      write_element<T>(given.data, given.dtype, at, dropped ? 0 : value);
      if (has_last) write_element(last.data, last.dtype, in_last, value);
    }
  }
};

}  // namespace fastrnn::cuda
