// Attention backward. A task owns one whole head, so every sum has a fixed order and results repeat
// bit for bit. For each block of queries and block of keys it rebuilds the weights P and their
// gradient dS once and feeds all three products: dQ += dS K, dK += dS' Q and dV += P' dO.
#include "attention.h"

namespace mmk {
namespace {

constexpr int64_t kKeyBlock = 48;
constexpr int64_t kQueryBlock = 96;  // the length of the sums for dK and dV
constexpr int64_t kPanels = kQueryBlock / kPanel;

template <class T>
struct Problem {
  Head<T> grad, q, k, v, out, grad_q, grad_k, grad_v;
  const float *largest, *log_total;
};

template <class T>
class Backward {
 public:
  Backward(const Limits& limits, int64_t longest, int64_t dim, float scale)
      : limits_(limits),
        dim_(dim),
        words_(dim / kPerWord<T>),
        pitch_(round_up(dim, kLanes)),
        scale_(scale),
        key_rows_(round_up(longest, kTileRows) * words_),
        value_rows_(round_up(longest, kTileRows) * words_),
        key_columns_(ceil_div(longest, kPerWord<T>) * pitch_),
        grad_keys_(round_up(longest, kTileRows) * pitch_),
        grad_values_(round_up(longest, kTileRows) * pitch_),
        query_panels_(words_ * kQueryBlock),
        grad_panels_(words_ * kQueryBlock),
        out_panel_(words_ * kPanel),
        query_columns_(kQueryBlock * pitch_),
        grad_columns_(kQueryBlock * pitch_),
        grad_queries_(dim * kQueryBlock),
        scores_(kKeyBlock * kPanel),
        grad_scores_(kKeyBlock * kPanel),
        weight_rows_(kKeyBlock * kQueryBlock),
        grad_score_rows_(kKeyBlock * kQueryBlock) {}

  void run(Span span, Span key_span, In key_mask, const Problem<T>& head) {
    list_keys(key_span, key_mask, visible_);
    const int64_t keys = visible_.size(), end = span.first + span.length;
    pack_rows(head.k, visible_, key_rows_);
    pack_rows(head.v, visible_, value_rows_);
    pack_columns(head.k, keys, [&](int64_t j) { return visible_[j]; }, key_columns_, pitch_);
    std::fill_n(static_cast<float*>(grad_keys_), round_up(keys, kTileRows) * pitch_, 0.f);
    std::fill_n(static_cast<float*>(grad_values_), round_up(keys, kTileRows) * pitch_, 0.f);

    for (int64_t first = span.first; first < end; first += kQueryBlock) {
      run_queries(head, span.batch, first, std::min(kQueryBlock, end - first));
    }

    for (int64_t token = key_span.first, j = 0; token < key_span.first + key_span.length; ++token) {
      const bool seen = j < keys && visible_[j] == token;
      for_vectors(dim_, [&](int64_t d, int lanes) MMK_LAMBDA_INLINE {
        store(head.grad_k[token] + d, seen ? load(grad_keys_ + j * pitch_ + d) * scale_ : Vec{}, lanes);
        store(head.grad_v[token] + d, seen ? load(grad_values_ + j * pitch_ + d) : Vec{}, lanes);
      });
      j += seen;
    }
  }

 private:
  void run_queries(const Problem<T>& head, int64_t batch, int64_t first, int64_t count) {
    const auto in_panel = [&](int64_t p) { return std::min<int64_t>(kPanel, count - p * kPanel); };
    const int64_t panels = ceil_div(count, kPanel), keys = visible_.size();
    int64_t first_key = keys, end_key = 0;
    for (int64_t p = 0; p < panels; ++p) {
      prepare_panel(head, p, first + p * kPanel, in_panel(p));
      seen_[p].set(limits_, batch, first + p * kPanel, in_panel(p), keys);
      first_key = std::min(first_key, seen_[p].first), end_key = std::max(end_key, seen_[p].end);
    }
    const auto token_at = [&](int64_t i) { return first + i; };
    pack_columns(head.q, count, token_at, query_columns_, pitch_);
    pack_columns(head.grad, count, token_at, grad_columns_, pitch_);
    std::fill_n(static_cast<float*>(grad_queries_), panels * dim_ * kPanel, 0.f);

    for (int64_t start = first_key; start < end_key; start += kKeyBlock) {
      const int64_t block = std::min(kKeyBlock, end_key - start);
      for (int64_t p = 0; p < panels; ++p) {
        with_vectors(ceil_div(in_panel(p), kLanes), [&](auto vectors) {
          project<vectors()>(key_rows_ + start * words_, query_panels_ + p * words_ * kPanel, block, scores_);
          seen_[p].hide(scores_, start, block, vectors());
          project<vectors()>(value_rows_ + start * words_, grad_panels_ + p * words_ * kPanel, block, grad_scores_);
          differentiate<vectors()>(p, block);
          add_to_queries<vectors()>(p, start, block);
        });
      }
      add_to_keys(weight_rows_, grad_columns_, count, block, grad_values_ + start * pitch_);
      add_to_keys(grad_score_rows_, query_columns_, count, block, grad_keys_ + start * pitch_);
    }

    const Vec factors[] = {splat(scale_), splat(scale_), splat(scale_)};
    for (int64_t p = 0; p < panels; ++p) {
      unpack_panel(grad_queries_ + p * dim_ * kPanel, factors, head.grad_q, first + p * kPanel, in_panel(p));
    }
  }

  void prepare_panel(const Problem<T>& head, int64_t p, int64_t first, int64_t count) {
    float* grads = grad_panels_ + p * words_ * kPanel;
    pack_panel(head.q, first, count, query_panels_ + p * words_ * kPanel);
    pack_panel(head.grad, first, count, grads);
    pack_panel(head.out, first, count, out_panel_);
    for_vectors(count, [&](int64_t lane, int lanes) {
      Row& row = rows_[p][lane / kLanes];
      row = {load(head.largest + first + lane, lanes), load(head.log_total + first + lane, lanes), Vec{}};
      // Summed in the order of dO V', so the two cancel exactly where one key has all the weight.
      for (int64_t w = lane; w < words_ * kPanel; w += kPanel) {
        row.delta = multiply_add<T>(row.delta, load(out_panel_ + w), load(grads + w));
      }
    });
  }

  // target[j][lane] = rows[j] . panel[lane]
  template <int kVectors>
  __attribute__((noinline)) void project(const float* rows, const float* panel, int64_t block, float* target) {
    const int64_t words = words_;
    for (int64_t j = 0; j < block; j += kTileRows) {
      Vec tile[kTileRows][kVectors];
      multiply<T>(tile, rows + j * words, words, 1, panel, kPanel, words);
      MMK_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        MMK_UNROLL
        for (int v = 0; v < kVectors; ++v) store(target + (j + i) * kPanel + v * kLanes, tile[i][v]);
      }
    }
  }

  // Writes P and dS as words for sums over queries, and dS in place as words for sums over keys.
  template <int kVectors>
  __attribute__((noinline)) void differentiate(int64_t p, int64_t block) {
    using Element = std::conditional_t<kPerWord<T> == 2, BFloat16, float>;
    const float rate = scale_ * kLog2E;
    const float* const scores = scores_;
    float* const grad_scores = grad_scores_;
    Element* const weight_rows = reinterpret_cast<Element*>(static_cast<float*>(weight_rows_));
    Element* const grad_rows = reinterpret_cast<Element*>(static_cast<float*>(grad_score_rows_));
    for (int v = 0; v < kVectors; ++v) {
      const Row row = rows_[p][v];
      for (int64_t j = 0; j < round_up(block, kTileRows); j += kPerWord<T>) {
        Vec grads[kPerWord<T>];
        MMK_UNROLL
        for (int i = 0; i < kPerWord<T>; ++i) {
          const int64_t at = (j + i) * kPanel + v * kLanes;
          const Vec weights = exp2<T>((load(scores + at) - row.largest) * rate - row.log_total);
          grads[i] = weights * (load(grad_scores + at) - row.delta);
          const int64_t in_row = (j + i) * kQueryBlock + p * kPanel + v * kLanes;
          store(weight_rows + in_row, weights);
          store(grad_rows + in_row, grads[i]);
        }
        if constexpr (kPerWord<T> == 2) grads[0] = join_pair(grads[0], grads[1]);
        store(grad_scores + j / kPerWord<T> * kPanel + v * kLanes, grads[0]);
      }
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void add_to_queries(int64_t p, int64_t start, int64_t block) {
    const Vec keep[] = {splat(1), splat(1), splat(1)};
    accumulate_panel<T, kVectors>(grad_queries_ + p * dim_ * kPanel, keep, key_columns_ + start / kPerWord<T> * pitch_,
                                  pitch_, dim_, grad_scores_, block);
  }

  // totals[j][d] += the sum over queries i of rows[j][i] * columns[i][d]
  __attribute__((noinline)) void add_to_keys(const float* rows, const float* columns, int64_t queries, int64_t block,
                                             float* totals) {
    const int64_t pitch = pitch_;
    for (int64_t d = 0; d < pitch;) {
      const int64_t left = (pitch - d) / kLanes;
      with_vectors(left == 4 ? 2 : left, [&](auto vectors) MMK_LAMBDA_INLINE {  // 2 + 2 beats 3 + 1
        for (int64_t j = 0; j < block; j += kTileRows) {
          constexpr int64_t kRowWords = kQueryBlock / kPerWord<T>;
          constexpr int kVectors = decltype(vectors)::value;
          Vec tile[kTileRows][kVectors];
          multiply<T>(tile, rows + j * kRowWords, kRowWords, 1, columns + d, pitch, ceil_div(queries, kPerWord<T>));
          add_tile(tile, totals + j * pitch + d, pitch);
        }
        d += vectors() * kLanes;
      });
    }
  }

  struct Row {
    Vec largest, log_total, delta;
  };

  const Limits& limits_;
  PanelLimits seen_[kPanels];
  const int64_t dim_, words_, pitch_;
  const float scale_;
  std::vector<int64_t> visible_;
  Scratch key_rows_, value_rows_, key_columns_, grad_keys_, grad_values_;  // the whole head
  Scratch query_panels_, grad_panels_, out_panel_, query_columns_, grad_columns_, grad_queries_;
  Scratch scores_, grad_scores_, weight_rows_, grad_score_rows_;  // one block of keys
  Row rows_[kPanels][kPanelVectors] = {};
};

}  // namespace

// Shapes as in attention_forward, but grad_k and grad_v have a head for each of q's.
void attention_backward(In grad, In q, In k, In v, In out, In stats, In key_mask, In cu_seqlens, In mask,
                        bool is_causal, float scale, Out grad_q, Out grad_k, Out grad_v) {
  const Spans spans(q, k, cu_seqlens);
  const Limits limits(mask, is_causal, k.size[2]);
  const int64_t heads = q.size[1], keys = spans.most_keys();
  with_dtype(q.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_tasks(spans.count() * heads, head_grain(2 * spans.longest(), 2 * keys, q.size[3]), [&] {
      return [&, backward = Backward<T>(limits, keys, q.size[3], scale)](int64_t task) mutable {
        const Span span = spans[task / heads];
        const int64_t b = span.batch, h = task % heads, shared = spans.key_head(h);
        backward.run(span, spans.keys_of(span), key_mask,
                     {{grad, b, h},
                      {q, b, h},
                      {k, b, shared},
                      {v, b, shared},
                      {out, b, h},
                      {grad_q, b, h},
                      {grad_k, b, h},
                      {grad_v, b, h},
                      stats.at<float>(0, b, h),
                      stats.at<float>(1, b, h)});
      };
    });
  });
}

}  // namespace mmk
