// A few tokens times a block of a matrix, where reading the matrix is all that counts.
//
// The block is read as four streams, each through a quarter of its rows. They lie in different pages, so the hardware
// prefetches all four at once: on a Zen 3 that gave a fifth more bytes a second than four neighbouring rows did.
#pragma once

#include "tile.h"

namespace mmk {

constexpr int kStreams = 4;
constexpr int64_t kLine = 64, kFetchAhead = 256;  // bytes; fetching further ahead was slower, and so was not at all

// totals[t][i] = tokens[t] . rows[i], in lanes that are yet to be summed
template <int kTokens, class T>
MMK_INLINE void dot_rows(const float* tokens, int64_t depth, const T* const (&rows)[kStreams],
                         Vec (&totals)[kTokens][kStreams]) {
  const auto add = [&](int64_t k, int count) MMK_LAMBDA_INLINE {
    MMK_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      const Vec weight = load(rows[i] + k, count);
      MMK_UNROLL
      for (int t = 0; t < kTokens; ++t) totals[t][i] += weight * load(tokens + t * depth + k, count);
    }
  };
  constexpr int64_t kPerLine = kLine / sizeof(T);
  int64_t k = 0;
  for (; k + kPerLine <= depth; k += kPerLine) {
    MMK_UNROLL
    for (const T* row : rows) __builtin_prefetch(row + k + kFetchAhead / sizeof(T));
    MMK_UNROLL
    for (int part = 0; part < kPerLine; part += kLanes) add(k + part, kLanes);
  }
  for_vectors(depth - k, [&](int64_t rest, int count) MMK_LAMBDA_INLINE { add(k + rest, count); });
}

// results[t * pitch + i] = tokens[t] . block[i], for `count` tokens of `depth` floats and `rows` rows `stride` apart
template <class T>
__attribute__((noinline)) void dot_block(const float* tokens, int64_t count, int64_t depth, const T* block,
                                         int64_t rows, int64_t stride, float* results, int64_t pitch) {
  const int64_t quarter = ceil_div(rows, kStreams);
  for (int64_t step = 0; step < quarter; ++step) {
    int64_t indices[kStreams];
    const T* picked[kStreams];
    for (int i = 0; i < kStreams; ++i) {
      indices[i] = std::min(i * quarter + step, rows - 1);
      picked[i] = block + indices[i] * stride;
    }
    for (int64_t first = 0; first < count; first += 3) {
      with_vectors(count - first, [&](auto group) MMK_LAMBDA_INLINE {
        constexpr int kTokens = group();
        Vec totals[kTokens][kStreams] = {};
        dot_rows(tokens + first * depth, depth, picked, totals);
        MMK_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          MMK_UNROLL
          for (int i = 0; i < kStreams; ++i) results[(first + t) * pitch + indices[i]] = sum_lanes(totals[t][i]);
        }
      });
    }
  }
}

// Asks for the start of each stream of a block that is about to be read.
template <class T>
void fetch_streams(const T* block, int64_t rows, int64_t stride, int64_t bytes) {
  const int64_t stream = ceil_div(rows, kStreams) * stride;
  for (int64_t k = 0; k < std::min<int64_t>(stream, bytes / sizeof(T)); k += kLine / sizeof(T)) {
    for (int i = 0; i < kStreams; ++i) __builtin_prefetch(block + i * stream + k);
  }
}

}  // namespace mmk
