// One new token of each sequence through a run of decoder layers, in one call and one parallel region.
//
// A layer is five phases, and each phase is a number of tasks: a head of Q, K or V, a span of keys, or a block of a
// weight's rows. Threads take tasks from one counter, and a task starts once all of the phases before it are done. So
// nothing depends on how many threads there are, and a thread that has to wait fetches its weights meanwhile. What a
// whole phase reads, such as a norm, is so small that each thread works it out for itself.
#include <thread>

#include "cached_attention.h"
#include "gates.h"
#include "rope.h"

namespace mmk {
namespace {

// The fields of Weights in mmkernels/ops/decoder_step/layer.py. Each product's bias follows its weight.
enum Slot {
  kAttentionNorm,
  kQ,
  kK = kQ + 2,
  kV = kK + 2,
  kQNorm = kV + 2,
  kKNorm,
  kO,
  kMlpNorm = kO + 2,
  kGate,
  kUp = kGate + 2,
  kDown = kUp + 2,
  kSlots = kDown + 2
};
enum Phase { kProject, kAttend, kOutput, kWiden, kNarrow, kPhases };

constexpr int64_t kTaskBytes = 512 << 10;  // of a weight: long streams, and yet little waiting at the end of a phase
constexpr int64_t kMostSpans = 16;

// The sizes that all layers share, and the activations that threads hand to each other.
template <class T>
struct Step {
  Step(const Tensor& x, In cos, In sin, In mask, const std::vector<Input>& weights, const std::vector<Output>& caches,
       const DecoderSettings& settings)
      : cos(cos),
        sin(sin),
        mask(mask),
        weights(weights),
        caches(caches),
        settings(settings),
        batch(x.size[0]),
        width(x.size[1]),
        inner(weights[kGate].size[0]),
        head_dim(caches[0].size[3]),
        heads(weights[kQ].size[0] / head_dim),
        kv_heads(caches[0].size[1]),
        length(caches[0].size[2]),
        span(round_up(ceil_div(length, kMostSpans), kKeysAtOnce)),
        spans(ceil_div(length, span)),
        residual(batch * width),
        queries(batch * heads * head_dim),
        partials(batch * spans * heads * Partial::floats(head_dim)),
        hidden(batch * inner) {
    block_rows[kOutput] = rows_at_once(width, heads * head_dim);
    block_rows[kWiden] = rows_at_once(inner, width);
    block_rows[kNarrow] = rows_at_once(width, inner);
    const int64_t counts[] = {heads + 2 * kv_heads, batch * kv_heads * spans, ceil_div(width, block_rows[kOutput]),
                              ceil_div(inner, block_rows[kWiden]), ceil_div(width, block_rows[kNarrow])};
    for (int phase = 0; phase < kPhases; ++phase) first_task[phase + 1] = first_task[phase] + counts[phase];
  }

  // Of a weight, in blocks that the threads can share evenly.
  static int64_t rows_at_once(int64_t rows, int64_t depth) {
    const int64_t most = std::clamp<int64_t>(kTaskBytes / (depth * sizeof(T)), 16, kChunk);
    return round_up(ceil_div(rows, round_up(ceil_div(rows, most), thread_count())), 16);
  }

  In cos, sin, mask;
  const std::vector<Input>& weights;
  const std::vector<Output>& caches;
  const DecoderSettings& settings;
  const int64_t batch, width, inner, head_dim, heads, kv_heads, length, span, spans;
  int64_t block_rows[kPhases] = {};
  int64_t first_task[kPhases + 1] = {};  // within a layer
  const Scratch residual, queries, partials, hidden;
  alignas(kLine) std::atomic<int64_t> taken{0};
  alignas(kLine) std::atomic<int64_t> done{0};
};

template <class T>
class StepWorker {
 public:
  explicit StepWorker(Step<T>& step)
      : step_(step),
        pitch_(std::max(kChunk, step.head_dim)),
        input_(step.batch * std::max(step.width, step.heads * step.head_dim)),
        results_(2 * step.batch * pitch_),
        scores_(step.heads / step.kv_heads * kKeysAtOnce) {}

  void run() {
    const int64_t per_layer = step_.first_task[kPhases], tasks = per_layer * (step_.caches.size() / 2);
    int64_t entered = -1;  // the first task of the phase that this thread is in
    int64_t finished = 0;  // tasks of that phase, which no one waits for before it is over
    while (true) {
      const int64_t task = std::min(tasks, step_.taken.fetch_add(1, std::memory_order_relaxed));
      const int64_t within = task % per_layer;
      int phase = 0;
      while (within >= step_.first_task[phase + 1]) ++phase;
      const int64_t index = within - step_.first_task[phase];
      if (task - index != entered) {
        step_.done.fetch_add(std::exchange(finished, 0), std::memory_order_release);
        if (task == tasks) return;
        entered = task - index;
        weights_ = &step_.weights[task / per_layer * kSlots], cache_ = &step_.caches[task / per_layer * 2];
        fetch(phase, index);
        wait_for(entered);
        prepare(phase);
      }
      work(phase, index);
      ++finished;
    }
  }

 private:
  struct Block {
    int slot;
    int64_t first, rows;
  };

  void wait_for(int64_t tasks) const {
    for (int spins = 0; step_.done.load(std::memory_order_acquire) < tasks; ++spins) {
      spin_pause();
      if (spins > 1 << 10) std::this_thread::yield();  // the thread that is behind may need this core
    }
  }

  Block block_of(int phase, int64_t index) const {
    if (phase == kProject) {
      const int64_t kv_index = index - step_.heads, head = kv_index < 0 ? index : kv_index % step_.kv_heads;
      return {kv_index < 0 ? kQ : kv_index < step_.kv_heads ? kK : kV, head * step_.head_dim, step_.head_dim};
    }
    const int slot = phase == kOutput ? kO : phase == kWiden ? kGate : kDown;
    const int64_t rows = step_.block_rows[phase];
    return {slot, index * rows, std::min(rows, weights_[slot].size[0] - index * rows)};
  }

  void fetch(int phase, int64_t index) const {
    if (phase == kAttend) return;
    const Block block = block_of(phase, index);
    const Tensor& weight = weights_[block.slot];
    fetch_streams(weight.at<T>(block.first), block.rows, weight.stride[0], 2 * kFetchAhead);
  }

  void prepare(int phase) {
    if (phase == kProject) norm_residual(kAttentionNorm, step_.settings.attention_epsilon);
    if (phase == kWiden) norm_residual(kMlpNorm, step_.settings.mlp_epsilon);
    if (phase != kOutput) return;
    const int64_t heads = step_.heads, head_dim = step_.head_dim;
    for (int64_t b = 0; b < step_.batch; ++b) {
      for (int64_t h = 0; h < heads; ++h) {
        combine_spans(step_.partials + (b * step_.spans * heads + h) * Partial::floats(head_dim), step_.spans, heads,
                      head_dim, input_ + (b * heads + h) * head_dim);
      }
    }
  }

  void work(int phase, int64_t index) {
    if (phase == kAttend) return attend(index);
    const Block block = block_of(phase, index);
    multiply(phase == kNarrow ? step_.hidden : input_, block, results_);
    if (phase == kProject) return finish_head(block);
    if (phase == kWiden) return finish_hidden(block);
    for (int64_t b = 0; b < step_.batch; ++b) {
      float* const residual = step_.residual + b * step_.width + block.first;
      for_vectors(block.rows, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
        store(residual + c, round_to<T>(load(residual + c, count) + load(results_ + b * pitch_ + c, count)), count);
      });
    }
  }

  void rms_norm(float* row, const Tensor& weight, float epsilon) const {
    const float scale = center(row, weight.size[0], epsilon, false);
    for_vectors(weight.size[0], [&](int64_t c, int count) MMK_LAMBDA_INLINE {
      store(row + c, load(row + c, count) * scale * load(weight.at<T>() + c, count), count);
    });
  }

  void norm_residual(int slot, float epsilon) {
    convert_row<float, float>(step_.residual, input_, step_.batch * step_.width);
    for (int64_t b = 0; b < step_.batch; ++b) rms_norm(input_ + b * step_.width, weights_[slot], epsilon);
  }

  void multiply(const float* tokens, const Block& block, float* results) const {
    const Tensor &weight = weights_[block.slot], &bias = weights_[block.slot + 1];
    dot_block(tokens, step_.batch, weight.size[1], weight.at<T>(block.first), block.rows, weight.stride[0], results,
              pitch_);
    for (int64_t b = 0; bias && b < step_.batch; ++b) {
      for_vectors(block.rows, [&](int64_t c, int count) MMK_LAMBDA_INLINE {
        add_to(results + b * pitch_ + c, load(bias.at<T>() + block.first + c, count), count);
      });
    }
  }

  // A query goes to the next phase, and a key or a value to the last place in the cache.
  void finish_head(const Block& block) {
    const int64_t head_dim = step_.head_dim, head = block.first / head_dim;
    for (int64_t b = 0; b < step_.batch; ++b) {
      float* const row = results_ + b * pitch_;
      if (block.slot == kV) {
        convert_row(row, cache_[1].at<T>(b, head, step_.length - 1), head_dim);
      } else if (block.slot == kK) {
        if (weights_[kKNorm]) rms_norm(row, weights_[kKNorm], step_.settings.k_epsilon);
        rotate_heads(row, cache_[0].at<T>(b, head, step_.length - 1), head_dim, step_.cos, step_.sin, b, false);
      } else {
        if (weights_[kQNorm]) rms_norm(row, weights_[kQNorm], step_.settings.q_epsilon);
        for (int64_t c = 0; c < head_dim; ++c) row[c] *= step_.settings.scale * kLog2E;
        float* const query = step_.queries + b * step_.heads * head_dim + block.first;
        rotate_heads(row, query, head_dim, step_.cos, step_.sin, b, false);
      }
    }
  }

  void attend(int64_t index) {
    const int64_t span = index % step_.spans, kv_head = index / step_.spans % step_.kv_heads;
    const int64_t b = index / step_.spans / step_.kv_heads, start = span * step_.span;
    const int64_t heads = step_.heads, group = heads / step_.kv_heads, head_dim = step_.head_dim;
    const Tensor& mask = step_.mask;
    attend_span(step_.queries + (b * heads + kv_head * group) * head_dim, group, head_dim,
                cache_[0].at<T>(b, kv_head, start), cache_[1].at<T>(b, kv_head, start),
                mask ? mask.at<bool>(mask.size[0] == 1 ? 0 : b) + start : nullptr,
                std::min(step_.span, step_.length - start), scores_,
                step_.partials + ((b * step_.spans + span) * heads + kv_head * group) * Partial::floats(head_dim));
  }

  void finish_hidden(const Block& gate) {
    float* const ups = results_ + step_.batch * pitch_;
    multiply(input_, {kUp, gate.first, gate.rows}, ups);
    with_gate(step_.settings.activation, [&](auto make_gate) {
      for (int64_t b = 0; b < step_.batch; ++b) {
        activate_chunk<false, float>(results_ + b * pitch_, nullptr, ups + b * pitch_, nullptr,
                                     step_.hidden + b * step_.inner + gate.first, nullptr, gate.rows, make_gate);
      }
    });
  }

  Step<T>& step_;
  const int64_t pitch_;
  const Scratch input_, results_, scores_;
  const Input* weights_ = nullptr;  // of the present layer
  const Output* cache_ = nullptr;
};

}  // namespace

// x [B, C] -> out [B, C]. cos and sin are fp32 [B or 1, 1, D], and the mask is bool [B or 1, 1, 1, S] or absent. Each
// layer has kSlots weights, and its keys and values, [B, kv heads, S, D] with dense heads, whose last token is filled
// here.
void decoder_step(InRows x, In cos, In sin, In mask, const std::vector<Input>& weights,
                  const std::vector<Output>& caches, const DecoderSettings& settings, OutRows out) {
  with_dtype(x.dtype, [&](auto element) {
    using T = decltype(element);
    Step<T> step(x, cos, sin, mask, weights, caches, settings);
    for (int64_t b = 0; b < step.batch; ++b) convert_row(x.at<T>(b), step.residual + b * step.width, step.width);
    const bool is_small = step.width * (step.inner + step.length) * step.batch < 1 << 16;
    parallel_ranges(is_small ? 1 : thread_count(), 1, [&](int64_t, int64_t) { StepWorker<T>(step).run(); });
    for (int64_t b = 0; b < step.batch; ++b) convert_row(step.residual + b * step.width, out.at<T>(b), step.width);
  });
}

}  // namespace mmk
