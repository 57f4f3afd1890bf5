// A product with one-hot rows, and its weight's gradient.
#pragma once

#include <bit>

#include "cuda/rnn/tape.h"
#include "cuda/runtime/blas.h"

namespace fastrnn::cuda {

inline void read_tokens(const Call& call, const Timeline& timeline, const Sequence& x, Index count,
                        std::int32_t* tokens) {
  for_each(call, 1, timeline.count, [=] FASTRNN_LAMBDA(Index, int at) {
    const Index token = *x.at<Index>(timeline.places[at].row, timeline.places[at].step);
    const int flag = timeline.flags[at];
    const bool valid = token >= 0 && token < count && !(flag & kInvalid);
    tokens[at] = !(flag & kLive) ? kPaddedToken : valid ? std::int32_t(token) : kInvalidToken;
  });
}

template <class T>
void look_up(const Call& call, Index positions, const std::int32_t* tokens, Dense weight,
             Index rows, Index columns, T* results, Index stride) {
  for_each(call, positions, rows, [=] FASTRNN_LAMBDA(Index at, int j) {
    const std::int32_t token = tokens[at];
    results[at * stride + j] = token >= 0
                                   ? read_element<T>(weight.data, weight.dtype, j * columns + token)
                               : token == kPaddedToken ? 0
                                                       : not_a_number<T>();
  });
}

// The gradient of a gathered W_ih, without atomics. A block takes one token and 128 rows of W_ih,
// and its warps add up different positions of that token.
template <class T, class Stored>
struct TokenGrads {
  static constexpr int kMaxThreads = 256, kWarps = kMaxThreads / kWarp;
  static constexpr int kEach = 4, kRows = kEach * kWarp;
  int positions;
  int pieces;  // of a token's rows
  Index rows, columns, stride;
  runtime::Pairs sorted;  // tokens, and their positions
  const Stored* dx;
  Dense dweight;

  // There are blocks for each token, or for each position if those are fewer.
  FASTRNN_DEVICE void operator()() const {
    const int index = block_index() / pieces;
    const std::uint32_t token = columns <= positions ? index : sorted.keys[index];
    if (token >= columns || (columns > positions && index && sorted.keys[index - 1] == token))
      return;
    add_up(token, count_below(token), count_below(token + 1), block_index() % pieces * kRows);
  }

  FASTRNN_DEVICE int count_below(std::uint32_t token) const {
    return partition_point(positions, [&](int i) { return sorted.keys[i] < token; });
  }

  FASTRNN_DEVICE void add_up(std::uint32_t token, int first, int end, Index first_row) const {
    constexpr int kRun = 64;  // added one by one, millions of positions would lose a thousandth
    const int lane = thread_index() % kWarp, warp = thread_index() / kWarp;
    T sums[kEach] = {};
    for (Index at = Index(first) + warp; at < end;) {
      T some[kEach] = {};
      for (int k = 0; k < kRun && at < end; ++k, at += kWarps) {
        const Stored* grads = dx + sorted.values[at] * stride;
        FASTRNN_UNROLL
        for (int i = 0; i < kEach; ++i)
          some[i] += widen(grads[smaller(first_row + i * kWarp + lane, rows - 1)]);
      }
      FASTRNN_UNROLL
      for (int i = 0; i < kEach; ++i) sums[i] += some[i];
    }
    T* partial = reinterpret_cast<T*>(shared_memory());
    FASTRNN_UNROLL
    for (int i = 0; i < kEach; ++i) partial[warp * kRows + i * kWarp + lane] = sums[i];
    sync_block();

    const Index row = first_row + thread_index();
    if (thread_index() < kRows && row < rows) {
      T total = 0;
      for (int w = 0; w < kWarps; ++w) total += partial[w * kRows + thread_index()];
      write_element(dweight.data, dweight.dtype, row * columns + token, total);
    }
  }
};

// Padded and invalid tokens come last, since as unsigned numbers they are the largest.
inline runtime::Pairs sort_by_token(Call& call, int positions, const std::int32_t* tokens,
                                    Index columns) {
  const auto take = [&] { return call.take<std::uint32_t>(positions); };
  std::uint32_t* numbers = take();
  for_each(call, 1, positions, [=] FASTRNN_LAMBDA(Index, int at) { numbers[at] = at; });
  const runtime::Pairs given{reinterpret_cast<std::uint32_t*>(const_cast<std::int32_t*>(tokens)),
                             numbers};
  const runtime::Pairs sorted{take(), take()};
  const int bits = std::bit_width(std::uint32_t(columns - kInvalidToken));
  const Index bytes =
      runtime::sort_pairs(call.stream(), given, sorted, positions, bits, nullptr, 0);
  runtime::sort_pairs(call.stream(), given, sorted, positions, bits, call.take<char>(bytes), bytes);
  return sorted;
}

template <class T>
void sum_by_token(Call& call, int positions, const std::int32_t* tokens, Matrix dx, Index rows,
                  Index columns, Dense dweight) {
  const runtime::Pairs sorted = sort_by_token(call, positions, tokens, columns);
  if (columns > positions) copy_dense<T>(call, dweight, Dense{}, rows * columns);
  visit_stored<T>(dx.dtype, [&](auto stored) {
    using Grads = TokenGrads<T, decltype(stored)>;
    const Index candidates = smaller(columns, positions);
    const int pieces = int(ceil_div(rows, Grads::kRows));
    launch(
        call,
        Launch{candidates * pieces, Grads::kMaxThreads, Grads::kWarps * Grads::kRows * sizeof(T)},
        Grads{positions, pieces, rows, columns, dx.stride, sorted,
              static_cast<const decltype(stored)*>(dx.data), dweight});
  });
}

}  // namespace fastrnn::cuda
