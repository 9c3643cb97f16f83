// One thread's share of a matrix product. It packs a group of tokens into panels and sweeps a range of output columns,
// so only the tokens are transposed. The weight is read in one of three ways, and always fetched ahead:
//
// - A handful of tokens take plain dot products, since reading the weight is all that counts.
// - A short group multiplies the weight where it lies, since a copy would serve too few tokens to pay.
// - Otherwise, and for a weight that is transposed or needs widening, it is copied a block at a time.
#pragma once

#include "dots.h"
#include "tile.h"

namespace mmk {

// CPUs with AVX-512 have twice the L2, and their panels are twice as wide.
constexpr int64_t kDepth = kLanes == 16 ? 128 : 192;   // a panel this many words deep stays in L1,
constexpr int64_t kColumns = kLanes == 16 ? 192 : 96;  // a block of the weight in L2,
constexpr int64_t kGroup = 528;                        // and so do its totals for this many tokens
constexpr int64_t kPitch = kDepth + 16;                // of a block's rows; a power of two would crowd a few cache sets
constexpr int64_t kShortGroup = 4 * kPanel;
constexpr int64_t kWordsInL2 = kLanes == 16 ? 160 << 10 : 80 << 10;
constexpr int64_t kFewTokens = 6;

// What the work after a panel's product will touch.
struct Ahead {
  Prefetcher &weights, source, output;
  const float* panel;  // one run, so it is fetched between the multiplications
};

// totals[i][lane] (+)= the sum over k of weights[i * row + k * step] * panel[k][lane]
template <class T, int kVectors, bool kByRows>
__attribute__((noinline)) void add_block(const float* weights, int64_t columns, const float* panel, int64_t depth,
                                         bool first, float* totals, Ahead& ahead) {
  const int64_t stream_step = ceil_div(kPanel * sizeof(float), ceil_div(columns, kTileRows));
  const char* stream = reinterpret_cast<const char*>(ahead.panel);
  for (int64_t i = 0; i < columns; i += kTileRows, totals += kTileRows * kPanel, stream += depth * stream_step) {
    ahead.weights(), ahead.source(), ahead.output();
    Vec tile[kTileRows][kVectors];
    multiply<T>(tile, weights + i * kPitch, kByRows ? kPitch : 1, kByRows ? 1 : kTileRows, panel, kPanel, depth, stream,
                stream_step);
    add_tile(tile, totals, kPanel, first);
  }
}

// The same for one tile of columns over the whole depth, with the weight read where it lies.
template <class T, int kVectors>
__attribute__((noinline)) void add_rows(const float* weights, int64_t pitch, const float* panel, int64_t depth,
                                        int64_t step, float* totals, const char* stream, int64_t stream_step) {
  for (int64_t w = 0; w < depth; w += step) {
    Vec tile[kTileRows][kVectors];
    multiply<T>(tile, weights + w, pitch, 1, panel + w * kPanel, kPanel, std::min(step, depth - w),
                stream + w * stream_step, stream_step);
    add_tile(tile, totals, kPanel, w == 0);
  }
}

// One thread's work on a group of tokens.
template <class T>
class Worker {
 public:
  Worker(const Tensor& x, const int32_t* order, int64_t tokens, int64_t columns, bool by_dots)
      : x_(x),
        order_(order),
        depth_(x.size[1]),
        words_(ceil_div(depth_, kPerWord<T>)),
        step_(round_up(ceil_div(words_, ceil_div(words_, kDepth)), 4)),  // even blocks round least
        pitch_(round_up(columns, std::max(kLanes, kTileRows))),
        by_dots_(by_dots),
        packed_(by_dots ? tokens * depth_ : round_up(tokens, kPanel) * words_),
        weights_(by_dots ? 0 : pitch_ * kPitch),
        totals_(by_dots ? 0 : pitch_ * round_up(tokens, kPanel)),
        results_(pitch_ * std::max<int64_t>(kLanes, kFewTokens)) {}

  // Moves on to another group. Panels are packed as they are first needed, so their tokens can be fetched ahead.
  void take(int64_t first, int64_t count) {
    first_ = first, count_ = count, panels_ = ceil_div(count, kPanel), is_packed_ = false;
    for (int64_t t = 0; by_dots_ && t < count; ++t) convert_row(x_.at<T>(token(t)), packed_ + t * depth_, depth_);
  }

  // Calls finish(token, results) with each token's products for `columns` rows of the weight, which go to `output`.
  template <class Finish>
  void run(const Tensor& weight, const Tensor& output, int64_t column, int64_t columns, Finish finish) {
    if (by_dots_) {
      dot_block(packed_, count_, depth_, weight.at<T>(column), columns, weight.stride[0], results_, pitch_);
      for (int64_t t = 0; t < count_; ++t) finish(token(t), results_ + t * pitch_);
      return;
    }
    if (columns % kTileRows == 0 && is_in_words(weight) && is_short()) {
      run_in_place(weight, column, columns, finish);
    } else {
      run_by_blocks(weight, output, column, columns, finish);
    }
    is_packed_ = true;
  }

 private:
  // The first token of panel p. A last panel of one vector would wait on its own sums, so it takes one from the panel
  // before it.
  int64_t start_of(int64_t p) const {
    const bool borrows = p > 0 && p == panels_ - 1 && count_ - p * kPanel <= kLanes;
    return std::min(p * kPanel - borrows * kLanes, count_);
  }

  int64_t lanes_of(int64_t p) const { return start_of(p + 1) - start_of(p); }
  float* panel_at(int64_t p, int64_t w) const { return packed_ + (p * words_ + w) * kPanel; }

  // In place, every tile of columns reads all the panels, so more than two must fit L2.
  bool is_short() const { return panels_ <= 2 || (count_ <= kShortGroup && count_ * words_ <= kWordsInL2); }

  __attribute__((noinline)) void pack(int64_t p, int64_t w, int64_t words) {
    Tensor part = x_;
    part.data = x_.at<T>(0, w * kPerWord<T>), part.size[1] = std::min(words * kPerWord<T>, depth_ - w * kPerWord<T>);
    pack_matrix<T>(part, lanes_of(p), [&, start = start_of(p)](int64_t t) { return token(start + t); }, panel_at(p, w));
  }

  template <class Finish>
  void run_by_blocks(const Tensor& weight, const Tensor& output, int64_t column, int64_t columns, Finish finish) {
    const int64_t tiles = ceil_div(columns, kTileRows);
    for (int64_t w = 0; w < words_; w += step_) {
      const int64_t words = std::min(step_, words_ - w);
      copy_block(weight, column, columns, w, words);
      const bool is_last = w + words == words_;
      const int64_t later_w = is_last ? 0 : w + words;
      Prefetcher next_weights(block_at(weight, column + is_last * columns, columns, later_w), tiles * panels_);
      for (int64_t p = 0; p < panels_; ++p) {
        if (!is_packed_) pack(p, w, words);
        float* const totals = totals_ + (words == words_ ? 0 : p * kPanel * pitch_);
        const int64_t next = (p + 1) % panels_, next_w = next ? w : later_w;
        Ahead ahead{next_weights,
                    {is_packed_ ? Region{} : tokens_at(next, next_w), tiles},
                    {is_last ? rows_at(output, start_of(p), lanes_of(p), column, columns) : Region{}, tiles},
                    panel_at(next, next_w)};
        with_vectors(ceil_div(lanes_of(p), kLanes), [&](auto vectors) {
          const auto add = is_transposed(weight) ? add_block<T, vectors(), false> : add_block<T, vectors(), true>;
          add(weights_, columns, panel_at(p, w), words, w == 0, totals, ahead);
        });
        if (is_last) finish_panel(totals, start_of(p), lanes_of(p), columns, finish);
      }
    }
  }

  template <class Finish>
  void run_in_place(const Tensor& weight, int64_t column, int64_t columns, Finish finish) {
    for (int64_t p = 0; !is_packed_ && p < panels_; ++p) pack(p, 0, words_);
    const int64_t pitch = weight.stride[0] / kPerWord<T>;
    const int64_t stream_step = ceil_div(kTileRows * sizeof(float), panels_);
    for (int64_t i = 0; i < columns; i += kTileRows) {
      const float* const rows = reinterpret_cast<const float*>(weight.at<T>(column + i));
      const char* stream = reinterpret_cast<const char*>(rows + kTileRows * pitch);
      for (int64_t p = 0; p < panels_; ++p, stream += words_ * stream_step) {
        with_vectors(ceil_div(lanes_of(p), kLanes), [&](auto vectors) {
          add_rows<T, vectors()>(rows, pitch, panel_at(p, 0), words_, step_, totals_ + (p * pitch_ + i) * kPanel,
                                 stream, stream_step);
        });
      }
    }
    for (int64_t p = 0; p < panels_; ++p) {
      finish_panel(totals_ + p * kPanel * pitch_, start_of(p), lanes_of(p), columns, finish);
    }
  }

  template <class Finish>
  void finish_panel(const float* totals, int64_t start, int64_t lanes, int64_t columns, Finish finish) {
    const Vec one = splat(1);
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, lanes - lane);
      unpack_panel<float>(totals + lane, &one, {results_, pitch_, columns}, 0, count);
      for (int64_t t = 0; t < count; ++t) finish(token(start + lane + t), results_ + t * pitch_);
    }
  }

  // Whether the weight's rows are whole words, as they lie.
  bool is_in_words(const Tensor& weight) const {
    return sizeof(T) * kPerWord<T> == sizeof(float) && !is_transposed(weight) && depth_ % kPerWord<T> == 0 &&
           weight.stride[0] % kPerWord<T> == 0 && reinterpret_cast<uintptr_t>(weight.data) % sizeof(float) == 0;
  }

  int64_t token(int64_t t) const { return order_ ? order_[first_ + t] : first_ + t; }

  Region block_at(const Tensor& weight, int64_t column, int64_t columns, int64_t w) const {
    constexpr int64_t kSize = sizeof(T);
    if (column >= weight.size[0]) return {};
    const int64_t k = w * kPerWord<T>, depth = std::min(step_ * kPerWord<T>, depth_ - k);
    const T* const data = weight.at<T>(column, k);
    const int64_t width = std::min(columns, weight.size[0] - column);
    return is_transposed(weight) ? Region{data, depth, width * kSize, weight.stride[1] * kSize}
                                 : Region{data, width, depth * kSize, weight.stride[0] * kSize};
  }

  // Each tile's kTileRows columns take kTileRows * kPitch words. Those past the end are zero.
  __attribute__((noinline)) void copy_block(const Tensor weight, int64_t column, int64_t columns, int64_t first,
                                            int64_t words) {
    float* const block = weights_;
    const int64_t whole = columns / kTileRows * kTileRows, depth = depth_;
    if (whole < columns) std::fill_n(block + whole * kPitch, kTileRows * kPitch, 0.f);
    if (!is_transposed(weight)) {
      for (int64_t i = 0; i < columns; ++i) {
        const T* const row = weight.at<T>(column + i);
        for_vectors(words, [&](int64_t w, int n) MMK_LAMBDA_INLINE {
          store(block + i * kPitch + w, load_words(row, first + w, n, depth));
        });
      }
      return;
    }
    constexpr int kPiece = std::min(kLanes, kTileRows);
    for (int64_t w = 0; w < words; ++w) {
      for_vectors(columns, [&](int64_t i, int n) MMK_LAMBDA_INLINE {
        const Vec across = words_across<T>(weight, column + i, first + w, n);
        MMK_UNROLL
        for (int lane = 0; lane < kLanes; lane += kPiece) {
          const uint64_t at = i + lane, in_tile = at % kTileRows;
          std::memcpy(block + (at - in_tile) * kPitch + w * kTileRows + in_tile,
                      reinterpret_cast<const float*>(&across) + lane, kPiece * sizeof(float));
        }
      });
    }
  }

  Region tokens_at(int64_t p, int64_t w) const {
    if (is_transposed(x_)) return block_at(x_, first_ + start_of(p), lanes_of(p), w);
    return rows_at(x_, start_of(p), lanes_of(p), w * kPerWord<T>, step_ * kPerWord<T>);
  }

  Region rows_at(const Tensor& matrix, int64_t start, int64_t count, int64_t column, int64_t columns) const {
    constexpr int64_t kSize = sizeof(T);
    return {matrix.at<T>(order_ ? 0 : first_ + start, column), count, columns * kSize, matrix.stride[0] * kSize,
            order_ ? order_ + first_ + start : nullptr};
  }

  const Tensor& x_;
  const int32_t* const order_;
  const int64_t depth_, words_, step_, pitch_;
  const bool by_dots_;
  int64_t first_ = 0, count_ = 0, panels_ = 0;
  bool is_packed_ = false;
  Scratch packed_, weights_, totals_, results_;
};

}  // namespace mmk
