// The boundary between the Python extension and one instruction set's build of the CPU kernels.
// Shapes, dtypes and index values have been checked in Python before they get here.
#pragma once

#include <cstdint>
#include <vector>

#include "window_geometry.h"

namespace mmk {

enum class DType { kFloat32, kFloat16, kBFloat16, kOther };

// A borrowed tensor. `data` is null for an absent optional one.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kOther;
  int64_t size[4] = {};
  int64_t stride[4] = {};

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }
};

enum class Layout {
  kAsGiven,  // the last dimension is dense
  kRows,     // and all others are flattened into one
  kMatrix,   // as kRows, but a matrix may have its first dimension dense instead
};

// A tensor as a kernel wants it from the bindings.
template <Layout kLayout, bool kIsOutput>
struct Argument : Tensor {};

using Input = Argument<Layout::kAsGiven, false>;
using Matrix = Argument<Layout::kMatrix, false>;
using Output = Argument<Layout::kAsGiven, true>;
using OutputRows = Argument<Layout::kRows, true>;
using In = const Input&;
using Out = const Output&;
using InRows = const Argument<Layout::kRows, false>&;
using OutRows = const OutputRows&;

// The fields of Settings in mmkernels/ops/decoder_step/layer.py.
struct DecoderSettings {
  float attention_epsilon, q_epsilon, k_epsilon, mlp_epsilon, scale;
  int activation;
};

// torch's stable C entry points for its thread pool.
struct ThreadPool {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                          void* context);
  int32_t (*get_num_threads)(uint32_t* count);
};

// Each kernel is declared once here; the table and the Python bindings are generated from the list.
// Shapes are given where the kernel is defined.
#define MMK_KERNELS(X)                                                                                               \
  X(merge_forward, In x, Out merged, const std::vector<GridRun>& runs, int window_height, int window_width)          \
  X(merge_backward, In grad, Out grad_x, const std::vector<GridRun>& runs, int window_height, int window_width)      \
  X(route, In visual_mask, Out order, Out text_count)                                                                \
  X(check_plan, In order, In text_count)                                                                             \
  X(gather_rows, InRows source, In rows, OutRows gathered)                                                           \
  X(scatter_rows, InRows source, In rows, OutRows scattered, In cos, In sin, bool transposed)                        \
  X(project, const Matrix& x, In order, In text_count, const std::vector<Matrix>& weights,                           \
    const std::vector<Input>& biases, In cos, In sin, bool adds, const std::vector<OutputRows>& outputs)             \
  X(low_rank_down, InRows x, InRows kept, const Matrix& factor, float scale, OutRows hidden)                         \
  X(low_rank_up, InRows hidden, const Matrix& factor, InRows kept, OutRows target)                                   \
  X(low_rank_grad, InRows hidden, InRows x, InRows kept, OutRows grad)                                               \
  X(draw_kept, Out state, double chance, Out kept)                                                                   \
  X(inject_forward, In patches, In prefix, In position, In view_index, In registers, In weight, In bias, float eps,  \
    Out tokens)                                                                                                      \
  X(inject_backward, In grad, In patches, In prefix, In position, In view_index, In registers, In weight, float eps, \
    Out grad_patches, Out grad_prefix, Out sums)                                                                     \
  X(add_norm_forward, InRows x, InRows update, In weight, In bias, float eps, bool centers, OutRows total,           \
    OutRows normed)                                                                                                  \
  X(add_norm_backward, InRows grad_total, InRows grad_normed, InRows total, In weight, float eps, bool centers,      \
    OutRows grad, Out sums)                                                                                          \
  X(activate, InRows x, In bias, InRows up, InRows grad, int kind, OutRows out, OutRows grad_up)                     \
  X(attention_forward, In q, In k, In v, In key_mask, In cu_seqlens, In mask, bool is_causal, float scale, Out out,  \
    Out stats)                                                                                                       \
  X(attention_backward, In grad, In q, In k, In v, In out, In stats, In key_mask, In cu_seqlens, In mask,            \
    bool is_causal, float scale, Out grad_q, Out grad_k, Out grad_v)                                                 \
  X(decoder_step, InRows x, In cos, In sin, In mask, const std::vector<Input>& weights,                              \
    const std::vector<Output>& caches, const DecoderSettings& settings, OutRows out)

struct Kernels {
#define MMK_FIELD(name, ...) void (*name)(__VA_ARGS__);
  MMK_KERNELS(MMK_FIELD)
#undef MMK_FIELD
};

#define MMK_DECLARE(name, ...) void name(__VA_ARGS__);
MMK_KERNELS(MMK_DECLARE)
#undef MMK_DECLARE

}  // namespace mmk

// The only symbol that a kernel library exports.
extern "C" __attribute__((visibility("default"))) const mmk::Kernels* mmkernels_open(mmk::ThreadPool pool);
