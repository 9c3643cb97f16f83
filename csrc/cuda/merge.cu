// Windowed mean pooling, compiled by NVRTC for one element type and access width at a time.
//
// A thread owns one pack of channels of one merged token; threadIdx.x runs along channels, so a warp
// reads 512 contiguous bytes from each cell. There are no barriers and no shared memory, which lets
// the tests run this same source on the host.
//
// The launcher defines MMK_ELEMENT, MMK_PACK (elements per access) and MMK_RUNS (table capacity).
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../window_geometry.h"

using Element = MMK_ELEMENT;

struct alignas(sizeof(Element) * MMK_PACK) Pack {
  Element at[MMK_PACK];
};

// Passed by value, grids included, so a launch needs no copy to the device and a CUDA graph holds it whole.
// Strides count packs.
struct Job {
  Pack* cells;
  Pack* merged;
  long long cells_batch_stride, cell_stride, merged_batch_stride, merged_stride;
  long long batch, first_token, token_count;  // this launch covers token_count tokens of each batch entry
  int packs, window_height, window_width, run_count;
  mmk::GridRun runs[MMK_RUNS];
};

// Calls f(batch, token, window, pack) for this thread's share of the job.
template <class F>
__device__ __forceinline__ void for_own_packs(const Job& job, F f) {
  const long long item = static_cast<long long>(blockIdx.x) * blockDim.y + threadIdx.y;
  if (item >= job.batch * job.token_count) return;
  const long long batch = item / job.token_count;
  const long long token = job.first_token + item - batch * job.token_count;
  const mmk::Window window =
      mmk::locate_window(job.runs, MMK_RUNS == 1 ? 1 : job.run_count, token, job.window_height, job.window_width);
  for (int pack = threadIdx.x; pack < job.packs; pack += blockDim.x) f(batch, token, window, pack);
}

extern "C" __global__ void merge_forward(const __grid_constant__ Job job) {
  for_own_packs(job, [&](long long batch, long long token, mmk::Window window, int pack) {
    constexpr int kInFlight = 4;  // loads issued before the first is used
    const Pack* cell = job.cells + batch * job.cells_batch_stride + window.first_cell * job.cell_stride + pack;
    const long long next_row = (window.pitch - window.cols) * job.cell_stride;
    const int count = window.rows * window.cols;
    float totals[MMK_PACK] = {};
    for (int left = count, col = 0; left > 0; left -= kInFlight) {
      Pack loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i < left) loaded[i] = *cell;
        cell += job.cell_stride;
        if (++col == window.cols) {
          col = 0;
          cell += next_row;
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int c = 0; c < MMK_PACK; ++c) totals[c] += static_cast<float>(loaded[i].at[c]);
      }
    }
    Pack mean;
#pragma unroll
    for (int c = 0; c < MMK_PACK; ++c) mean.at[c] = static_cast<Element>(totals[c] / count);
    job.merged[batch * job.merged_batch_stride + token * job.merged_stride + pack] = mean;
  });
}

// Reads the gradient from `merged` and writes it to `cells`. Cells before the first grid get zeros.
extern "C" __global__ void merge_backward(const __grid_constant__ Job job) {
  for_own_packs(job, [&](long long batch, long long token, mmk::Window window, int pack) {
    Pack share = job.merged[batch * job.merged_batch_stride + token * job.merged_stride + pack];
    const int count = window.rows * window.cols;
#pragma unroll
    for (int c = 0; c < MMK_PACK; ++c) {
      share.at[c] = static_cast<Element>(static_cast<float>(share.at[c]) / count);
    }
    Pack* cells = job.cells + batch * job.cells_batch_stride + pack;
    for (long long row = 0; row < window.rows; ++row) {
      for (int col = 0; col < window.cols; ++col) {
        cells[(window.first_cell + row * window.pitch + col) * job.cell_stride] = share;
      }
    }
    if (token == 0) {
      for (long long cell = 0; cell < window.first_cell; ++cell) cells[cell * job.cell_stride] = Pack{};
    }
  });
}
