// Layer norm and its gradient, by a block that has a row to itself. All its threads must make each
// call together. A Row is a PhaseRow.
//
// A thread touches only its own units' columns, here and in the stages between the norms. So
// threads share nothing but the sums, and only those need barriers.
#pragma once

#include "core/program.h"
#include "cuda/runtime/math.h"

namespace fastrnn::cuda {

// Calls body(column) for this thread's units in each block.
template <class Row, class Body>
FASTRNN_DEVICE void for_own_columns(const Row& row, const Body& body) {
  const int units = row.view(kFrom).units, blocks = row.view(kFrom).blocks;
  for (int unit = thread_index(); unit < units; unit += block_threads()) {
    for (int block = 0; block < blocks; ++block) body(block * units + unit);
  }
}

template <class Row>
FASTRNN_DEVICE int width_of(const Row& row) {
  return row.view(kFrom).units * row.view(kFrom).blocks;
}

// Every thread gets the same bits.
template <class T, class Row, class Term>
FASTRNN_DEVICE T row_sum(const Row& row, const Term& term) {
  T own = 0, total = 0;
  for_own_columns(row, [&](int i) { own += term(i); });
  own = sum_lanes(own);
  T* partial = reinterpret_cast<T*>(shared_memory());
  if (thread_index() % kWarp == 0) partial[thread_index() / kWarp] = own;
  sync_block();  // every warp's sum is there
  for (int warp = 0; warp < block_threads() / kWarp; ++warp) total += partial[warp];
  sync_block();  // and has been read, so the next sum may overwrite it
  return total;
}

template <class T, class Row, class Term>
FASTRNN_DEVICE T row_mean(const Row& row, const Term& term) {
  return row_sum<T>(row, term) / T(width_of(row));
}

template <class T, class Row>
FASTRNN_DEVICE void normalise(const Row& row, const T* gain, const T* bias) {
  const T centre = row_mean<T>(row, [&](int i) { return row.get(kFrom, i); });
  const auto centred = [&](int i) { return row.get(kFrom, i) - centre; };
  const T variance = row_mean<T>(row, [&](int i) { return centred(i) * centred(i); });
  const T scale = 1 / ::sqrt(variance + T(kLayerNormEpsilon));
  if (row.has(kOther) && thread_index() == 0) row.set(kOther, width_of(row), scale);
  for_own_columns(row, [&](int i) {
    const T standard = centred(i) * scale;
    if (row.has(kOther)) row.set(kOther, i, standard);
    row.set(kTo, i, standard * gain[i] + (bias ? bias[i] : 0));
  });
}

template <class T, class Row>
FASTRNN_DEVICE void normalise_grad(const Row& row, const T* gain) {
  const auto dstandard = [&](int i) { return row.get(kFrom, i) * gain[i]; };
  const T through_mean = row_mean<T>(row, dstandard);
  const T through_variance =
      row_mean<T>(row, [&](int i) { return dstandard(i) * row.get(kOther, i); });
  const T scale = row.get(kOther, width_of(row));
  for_own_columns(row, [&](int i) {
    row.set(kTo, i, (dstandard(i) - through_mean - row.get(kOther, i) * through_variance) * scale);
  });
}

}  // namespace fastrnn::cuda
