// Attention forward. A task packs one head's keys and values, then runs an online softmax for one
// panel of queries after another. Heads are split further only when threads would otherwise idle.
#include <limits>

#include "attention.h"

namespace mmk {
namespace {

constexpr int64_t kScoreBlock = 96;  // a block of scores stays in L1

template <class T>
class Forward {
 public:
  Forward(const Limits& limits, int64_t longest, int64_t dim, float scale)
      : limits_(limits),
        dim_(dim),
        words_(dim / kPerWord<T>),
        pitch_(round_up(dim, kLanes)),
        rate_(scale * kLog2E),
        keys_(round_up(longest, kTileRows) * words_),
        values_(ceil_div(longest, kPerWord<T>) * pitch_),
        queries_(words_ * kPanel),
        scores_(kScoreBlock * kPanel),
        output_(dim * kPanel) {}

  void pack(Span span, In key_mask, Head<T> k, Head<T> v) {
    list_keys(span, key_mask, visible_);
    pack_rows(k, visible_, keys_);
    pack_columns(v, visible_.size(), [&](int64_t j) { return visible_[j]; }, values_, pitch_);
  }

  template <int kVectors>
  void attend(int64_t batch, Head<T> q, int64_t first, int64_t count, Head<T> out, float* largest, float* log_total) {
    pack_panel(q, first, count, queries_);
    std::fill_n(static_cast<float*>(output_), dim_ * kPanel, 0.f);
    Vec peak[kVectors], total[kVectors] = {}, factors[kVectors];
    for (Vec& lanes : peak) lanes = splat(std::numeric_limits<float>::lowest());

    // The rows to be written, and the next queries. Past the last query that is only a useless hint.
    const int64_t blocks = ceil_div(visible_.size() + 1, kScoreBlock), size = sizeof(T);
    Prefetcher next_out({out[first], count, dim_ * size, out.stride * size}, blocks);
    Prefetcher next_queries({q[first + count], count, dim_ * size, q.stride * size}, blocks);

    seen_.set(limits_, batch, first, count, visible_.size());
    for (int64_t start = seen_.first; start < seen_.end; start += kScoreBlock) {
      const int64_t block = std::min(kScoreBlock, seen_.end - start);
      next_out(), next_queries();
      Vec previous[kVectors];
      std::copy_n(peak, kVectors, previous);
      score<kVectors>(keys_ + start * words_, block, peak);
      if (seen_.hide(scores_, start, block, kVectors)) {
        std::copy_n(previous, kVectors, peak);
        for (int64_t j = 0; j < block; ++j) {
          for (int v = 0; v < kVectors; ++v) peak[v] = max(load(scores_ + j * kPanel + v * kLanes), peak[v]);
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        factors[v] = exp2<float>((previous[v] - peak[v]) * rate_);
        total[v] *= factors[v];
      }
      exponentiate<kVectors>(block, peak, total);
      mix<kVectors>(values_ + start / kPerWord<T> * pitch_, block, factors);
    }

    for (int v = 0; v < kVectors; ++v) {
      factors[v] = seen_.where_any(v, 1.f / total[v]);
      peak[v] = seen_.where_any(v, peak[v]);
    }
    unpack_panel(output_, factors, out, first, count);
    for (int64_t i = 0; largest && i < count; ++i) {
      const float sum = total[i / kLanes][i % kLanes];
      largest[first + i] = peak[i / kLanes][i % kLanes];
      log_total[first + i] = sum == 0 ? 0 : std::log2(sum);
    }
  }

 private:
  // The three steps are not inlined, so that each has every register to itself.
  template <int kVectors>
  __attribute__((noinline)) void score(const float* keys, int64_t block, Vec* peak) {
    const int64_t words = words_;
    const float* const queries = queries_;
    float* const scores = scores_;
    for (int64_t j = 0; j < block; j += kTileRows) {
      Vec tile[kTileRows][kVectors];
      multiply<T>(tile, keys + j * words, words, 1, queries, kPanel, words);
      MMK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Vec highest = peak[v];
        MMK_UNROLL
        for (int i = 0; i < kTileRows; ++i) {
          store(scores + (j + i) * kPanel + v * kLanes, tile[i][v]);
          highest = max(tile[i][v], highest);
        }
        peak[v] = highest;
      }
    }
  }

  // Turns scores into weights in place, as words, and adds them to `total`.
  template <int kVectors>
  __attribute__((noinline)) void exponentiate(int64_t block, const Vec* peak, Vec* total) {
    const float rate = rate_;
    float* const scores = scores_;
    Vec shift[kVectors], sums[kVectors] = {};
    std::copy_n(peak, kVectors, shift);
    for (int64_t j = 0; j < block; j += kPerWord<T>) {
      MMK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float* source = scores + j * kPanel + v * kLanes;
        Vec weights = exp2<T>((load(source) - shift[v]) * rate);
        sums[v] += weights;
        if constexpr (kPerWord<T> == 2) {
          const Vec second = j + 1 < block ? exp2<T>((load(source + kPanel) - shift[v]) * rate) : Vec{};
          sums[v] += second;
          weights = join_pair(weights, second);
        }
        store(scores + j / kPerWord<T> * kPanel + v * kLanes, weights);
      }
    }
    for (int v = 0; v < kVectors; ++v) total[v] += sums[v];
  }

  template <int kVectors>
  __attribute__((noinline)) void mix(const float* values, int64_t block, const Vec* keep) {
    accumulate_panel<T, kVectors>(output_, keep, values, pitch_, dim_, scores_, block);
  }

  const Limits& limits_;
  PanelLimits seen_;
  const int64_t dim_, words_, pitch_;
  const float rate_;
  std::vector<int64_t> visible_;
  Scratch keys_, values_, queries_, scores_, output_;
};

}  // namespace

// q, k, v [B, heads, S, D] -> out, and stats [2, B, heads, S]: each row's largest unscaled score and
// the log2 of its sum of weights. They stay apart because their sum rounds away the second at large logits.
// Without key_mask and cu_seqlens, k and v may have fewer heads and another length, and `mask` or `is_causal` may limit
// each query's keys.
void attention_forward(In q, In k, In v, In key_mask, In cu_seqlens, In mask, bool is_causal, float scale, Out out,
                       Out stats) {
  const Spans spans(q, k, cu_seqlens);
  const Limits limits(mask, is_causal, k.size[2]);
  const int64_t keys = spans.most_keys();
  const int64_t heads = q.size[1], longest = spans.longest(), all_heads = spans.count() * heads;
  const int64_t threads = thread_count();
  const int64_t splits = all_heads % threads == 0 && !cu_seqlens
                             ? 1
                             : std::min(ceil_div(8 * threads, all_heads), ceil_div(longest, 2 * kPanel));
  with_dtype(q.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_tasks(all_heads * splits, head_grain(longest, keys, q.size[3]), [&] {
      return [&, forward = Forward<T>(limits, keys, q.size[3], scale), packed = int64_t{-1}](int64_t task) mutable {
        const int64_t index = task / splits, split = task % splits, h = index % heads;
        const Span span = spans[index / heads];
        const int64_t b = span.batch, panels = ceil_div(span.length, kPanel), shared = spans.key_head(h);
        for (int64_t p = panels * split / splits; p < panels * (split + 1) / splits; ++p) {
          if (const int64_t wanted = index - h + shared; std::exchange(packed, wanted) != wanted) {
            forward.pack(spans.keys_of(span), key_mask, {k, b, shared}, {v, b, shared});
          }
          const int64_t count = std::min<int64_t>(kPanel, span.length - p * kPanel);
          with_vectors(ceil_div(count, kLanes), [&](auto vectors) {
            forward.template attend<vectors()>(b, {q, b, h}, span.first + p * kPanel, count, {out, b, h},
                                               stats.at<float>(0, b, h), stats.at<float>(1, b, h));
          });
        }
      };
    });
  });
}

}  // namespace mmk
