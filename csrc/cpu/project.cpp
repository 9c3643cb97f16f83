// Up to three linear layers on the same tokens, summed in fp32, with the gather, bias, RoPE and scatter on the way.
//
// A thread packs a group of tokens into panels and sweeps a range of output columns. Only the tokens are transposed.
// The weight is read in order, a block at a time, and the next block is fetched while this one is multiplied. With a
// handful of tokens, reading the weight is all that counts, and plain dot products do.
#include <cmath>

#include "parallel.h"
#include "rope.h"
#include "tile.h"

namespace mmk {
namespace {

// CPUs with AVX-512 have twice the L2, and their panels are twice as wide.
constexpr int64_t kDepth = kLanes == 16 ? 128 : 192;   // a panel this many words deep stays in L1,
constexpr int64_t kColumns = kLanes == 16 ? 192 : 96;  // a block of the weight in L2,
constexpr int64_t kGroup = 528;                        // and so do its totals for this many tokens
constexpr int64_t kPitch = kDepth + 16;                // of a block's rows; a power of two would crowd a few cache sets
constexpr int64_t kFewTokens = 6;

bool is_transposed(const Tensor& matrix) { return matrix.stride[1] != 1; }

// totals[i][lane] (+)= the sum over k of weights[i * row + k * step] * panel[k][lane]
template <class T, int kVectors, bool kByRows>
__attribute__((noinline)) void add_block(const float* weights, int64_t columns, const float* panel, int64_t depth,
                                         bool first, float* totals, Prefetcher& prefetch) {
  for (int64_t i = 0; i < columns; i += kTileRows, totals += kTileRows * kPanel) {
    prefetch();
    Vec tile[kTileRows][kVectors];
    multiply<T>(tile, weights + i * kPitch, kByRows ? kPitch : 1, kByRows ? 1 : kTileRows, panel, kPanel, depth);
    add_tile(tile, totals, kPanel, first);
  }
}

// results[t][i] = tokens[t] . weights[i], for four rows of the weight
template <int kTokens, class T>
MMK_INLINE void dot_rows(const float* tokens, int64_t depth, const T* const (&weights)[4], int64_t ahead,
                         float* results, int64_t pitch) {
  Vec totals[kTokens][4] = {};
  for_vectors(depth, [&](int64_t k, int count) MMK_LAMBDA_INLINE {
    MMK_UNROLL
    for (int i = 0; i < 4; ++i) {
      __builtin_prefetch(weights[i] + ahead + k);
      const Vec weight = load(weights[i] + k, count);
      MMK_UNROLL
      for (int t = 0; t < kTokens; ++t) totals[t][i] += weight * load(tokens + t * depth + k, count);
    }
  });
  for (int t = 0; t < kTokens; ++t) {
    for (int i = 0; i < 4; ++i) results[t * pitch + i] = sum_lanes(totals[t][i]);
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
        results_(pitch_ * kPanel) {}

  __attribute__((noinline)) void pack(int64_t first, int64_t count) {
    first_ = first, count_ = count;
    if (by_dots_) {
      for (int64_t t = 0; t < count; ++t) convert_row(x_.at<T>(token(t)), packed_ + t * depth_, depth_);
      return;
    }
    for (int64_t start = 0; start < count; start += kPanel) {
      float* const panel = packed_ + start * words_;
      const int64_t lanes = std::min<int64_t>(kPanel, count - start);
      if (is_transposed(x_)) {
        for (int64_t w = 0; w < words_; ++w) {
          for_vectors(lanes, [&](int64_t i, int n) MMK_LAMBDA_INLINE {
            store(panel + w * kPanel + i, words_across(x_, first + start + i, w, n));
          });
        }
      } else {
        const T* rows[kPanel];
        for (int64_t t = 0; t < lanes; ++t) rows[t] = x_.at<T>(token(start + t));
        pack_lanes(words_, lanes, panel, [&, depth = depth_](int64_t t, int64_t w, int n) MMK_LAMBDA_INLINE {
          return load_words(rows[t], w, n, depth);
        });
      }
    }
  }

  // Calls finish(token, results) with each token's products for `columns` rows of the weight.
  template <class Finish>
  void run(const Tensor& weight, int64_t column, int64_t columns, Finish finish) {
    by_dots_ ? dot(weight, column, columns) : multiply_panels(weight, column, columns);
    const Vec ones[] = {splat(1), splat(1), splat(1)};
    for (int64_t start = 0; start < count_; start += kPanel) {
      const int64_t lanes = std::min<int64_t>(kPanel, count_ - start);
      if (!by_dots_) unpack_panel<float>(totals_ + start * pitch_, ones, {results_, pitch_, columns}, 0, lanes);
      for (int64_t t = 0; t < lanes; ++t) finish(token(start + t), results_ + t * pitch_);
    }
  }

 private:
  int64_t token(int64_t t) const { return order_ ? order_[first_ + t] : first_ + t; }

  void dot(const Tensor& weight, int64_t column, int64_t columns) {
    for (int64_t i = 0; i < columns; i += 4) {
      const auto row = [&](int64_t j) { return weight.at<T>(column + std::min(i + j, columns - 1)); };
      const T* const rows[] = {row(0), row(1), row(2), row(3)};
      for (int64_t t = 0; t < count_; t += 3) {
        with_vectors(count_ - t, [&](auto tokens) {
          dot_rows<tokens()>(packed_ + t * depth_, depth_, rows, 4 * weight.stride[0], results_ + t * pitch_ + i,
                             pitch_);
        });
      }
    }
  }

  // Word w of `count` rows of a transposed matrix.
  MMK_INLINE Vec words_across(const Tensor& matrix, int64_t row, int64_t w, int count) const {
    const T* const first = static_cast<const T*>(matrix.data) + row + w * kPerWord<T> * matrix.stride[1];
    return load_words_down(first, w * kPerWord<T> + 1 < depth_ ? first + matrix.stride[1] : nullptr, count);
  }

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
        const Vec across = words_across(weight, column + i, first + w, n);
        MMK_UNROLL
        for (int lane = 0; lane < kLanes; lane += kPiece) {
          const uint64_t at = i + lane, in_tile = at % kTileRows;
          std::memcpy(block + (at - in_tile) * kPitch + w * kTileRows + in_tile,
                      reinterpret_cast<const float*>(&across) + lane, kPiece * sizeof(float));
        }
      });
    }
  }

  void multiply_panels(const Tensor& weight, int64_t column, int64_t columns) {
    const int64_t tiles = ceil_div(count_, kPanel) * ceil_div(columns, kTileRows);
    for (int64_t w = 0; w < words_; w += step_) {
      const int64_t words = std::min(step_, words_ - w);
      copy_block(weight, column, columns, w, words);
      const bool is_last = w + words == words_;
      Prefetcher prefetch(block_at(weight, column + is_last * columns, columns, is_last ? 0 : w + words), tiles);
      for (int64_t start = 0; start < count_; start += kPanel) {
        with_vectors(ceil_div(count_ - start, kLanes), [&](auto vectors) {
          (is_transposed(weight) ? add_block<T, vectors(), false>
                                 : add_block<T, vectors(), true>)(weights_, columns,
                                                                  packed_ + start * words_ + w * kPanel, words, w == 0,
                                                                  totals_ + start * pitch_, prefetch);
        });
      }
    }
  }

  const Tensor& x_;
  const int32_t* const order_;
  const int64_t depth_, words_, step_, pitch_;
  const bool by_dots_;
  int64_t first_ = 0, count_ = 0;
  Scratch packed_, weights_, totals_, results_;
};

// The tokens order[0, tokens) times weights[i * step] -> outputs[i]
template <class T>
void project_tokens(const Tensor& x, const int32_t* order, int64_t tokens, const Matrix* weights, const Input* biases,
                    int64_t step, const std::vector<OutputRows>& outputs, In cos, In sin, bool adds) {
  // Threads split the columns into units. A head stays whole, for RoPE.
  const int64_t unit = cos ? cos.size[2] : kTileRows, units_at_once = ceil_div(kColumns, unit);
  const int64_t vectors = ceil_div(tokens, kLanes), threads = thread_count();
  int64_t units = 0;
  bool by_dots = tokens <= kFewTokens && !is_transposed(x);
  for (size_t i = 0; i < outputs.size(); ++i) {
    units += ceil_div(outputs[i].size[1], unit);
    by_dots &= !is_transposed(weights[i * step]);
  }
  // A thread copies its tokens and its columns, which costs least when there are as many of each.
  const int64_t square = std::sqrt(static_cast<double>(tokens) * threads / (units * unit));
  int64_t groups = std::max(ceil_div(tokens, kGroup), std::min(square, tokens / kPanel));
  if (groups > 1 && groups * 2 >= threads) groups = std::min(round_up(groups, threads), vectors);
  const auto first_token = [&](int64_t group) { return std::min(tokens, vectors * group / groups * kLanes); };

  parallel_ranges(groups * units, row_grain(unit * x.size[1] * vectors), [&](int64_t begin, int64_t end) {
    Worker<T> worker(x, order, std::min(tokens, ceil_div(vectors, groups) * kLanes),
                     std::min(units_at_once, units) * unit, by_dots);
    for (int64_t at = begin, taken; at < end; at += taken) {
      const int64_t group = at / units;
      int64_t i = 0, column = at % units * unit;
      if (at == begin || column == 0) worker.pack(first_token(group), first_token(group + 1) - first_token(group));
      while (column >= outputs[i].size[1]) column -= round_up(outputs[i++].size[1], unit);
      const int64_t columns = std::min(std::min(units_at_once, end - at) * unit, outputs[i].size[1] - column);
      taken = ceil_div(columns, unit);
      const T* const bias = biases[i * step] ? biases[i * step].at<T>() + column : nullptr;
      worker.run(weights[i * step], column, columns, [&](int64_t token, float* results) {
        T* const target = outputs[i].at<T>(token) + column;
        const bool rotates = cos && i < 2;
        for_vectors(columns, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
          Vec sum = load(results + c, count);
          if (bias) sum += load(bias + c, count);
          if (adds) sum += load(target + c, count);
          rotates ? store(results + c, sum, count) : store(target + c, sum, count);
        });
        if (rotates) rotate_heads(results, target, columns, cos, sin, token, false);
      });
    }
  });
}

}  // namespace

// x [M, K], weights [N, K] and biases [N] -> outputs [M, N], all of one dtype. With a plan, each output has a text and
// then a visual weight and bias. With cos and sin, the first two outputs are rotated. With `adds`, the
// products are added to what the outputs hold.
void project(const Matrix& x, In order, In text_count, const std::vector<Matrix>& weights,
             const std::vector<Input>& biases, In cos, In sin, bool adds, const std::vector<OutputRows>& outputs) {
  if (order) check_plan(order, text_count);
  const int64_t tokens = x.size[0], texts = order ? *text_count.at<int32_t>() : tokens, experts = order ? 2 : 1;
  with_dtype(x.dtype, [&](auto element) {
    for (int64_t visual = 0; visual < experts; ++visual) {
      const int32_t* rows = order ? order.at<int32_t>() + visual * texts : nullptr;
      if (const int64_t count = visual ? tokens - texts : texts) {
        project_tokens<decltype(element)>(x, rows, count, &weights[visual], &biases[visual], experts, outputs, cos, sin,
                                          adds);
      }
    }
  });
}

}  // namespace mmk
