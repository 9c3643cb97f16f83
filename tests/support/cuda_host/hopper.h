// csrc/cuda/hopper.h for the host. A copy lands at once and a product runs only when it is waited for, which is the
// timing at which a buffer that is given back too soon does most harm.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <deque>

#include "block.h"

#define MMK_INLINE inline

namespace hopper {

using Element = std::conditional_t<MMK_BF16, __nv_bfloat16, __half>;

// As fake_driver.py writes it.
struct alignas(64) TensorMap {
  const char* address;
  unsigned long long sizes[4], strides[3], box[4], unused[4];
};

struct Barrier {
  int bytes;
  unsigned char arrivals, missing, phase;
};

using Batch = std::vector<std::function<void()>>;
static Batch open_batch[1024];
static std::deque<Batch> batches[1024];

template <class T>
T& at(unsigned address) {
  if (address + sizeof(T) > host::shared.size()) __builtin_trap();
  return *reinterpret_cast<T*>(&host::shared[address]);
}

inline Element& swizzled(unsigned address) { return at<Element>(address ^ (address >> 7 & 7) << 4); }

inline void count(unsigned address, int arrivals, int bytes) {
  Barrier& barrier = at<Barrier>(address);
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (barrier.missing == 0 && barrier.bytes == 0) barrier.missing = barrier.arrivals, barrier.phase ^= 1;
}

inline unsigned shared_memory() { return 0; }
inline void barrier_init(unsigned barrier, unsigned char arrivals) {
  at<Barrier>(barrier) = {0, arrivals, arrivals, 0};
}
inline void barrier_arrive(unsigned barrier) { count(barrier, 1, 0); }
inline void barrier_expect(unsigned barrier, int bytes) { count(barrier, 1, bytes); }

inline void barrier_wait(unsigned barrier, unsigned parity) {
  host::wait_until([=] { return at<Barrier>(barrier).phase != parity; });
}

inline void await_turn(int turn) { host::meet(host::block_meetings[1 + turn], 256); }
inline void give_turn(int turn) { host::block_meetings[1 + turn].arrive(256); }

inline void load_box(unsigned target, const TensorMap& map, unsigned barrier, int x, int y, int z, int w) {
  if (target % 1024 != 0) __builtin_trap();
  for (unsigned row = 0; row < map.box[1]; ++row) {
    const char* source = map.address + (y + row) * map.strides[0] + z * map.strides[1] + w * map.strides[2];
    for (unsigned col = 0; col < map.box[0]; ++col) {
      const bool is_inside = x + col < map.sizes[0] && y + row < map.sizes[1];
      swizzled(target + 128 * row + 2 * col) =
          is_inside ? reinterpret_cast<const Element*>(source)[x + col] : static_cast<Element>(0.0f);
    }
  }
  count(barrier, 0, -2 * static_cast<int>(map.box[0] * map.box[1]));
}

template <int kCount>
void shrink_registers() {}
template <int kCount>
void grow_registers() {}
template <class T>
void pin(T&) {}

inline float minus_infinity() { return -INFINITY; }
inline float log_of_two(float x) { return std::log2(x); }
inline float power_of_two(float x) { return std::exp2(x); }

inline unsigned pack(float first, float second) {
  const Element pair[2] = {static_cast<Element>(first), static_cast<Element>(second)};
  unsigned bits;
  std::memcpy(&bits, pair, sizeof bits);
  return bits;
}

inline void begin_products() {}

inline void end_products() {
  batches[threadIdx.x].push_back(std::move(open_batch[threadIdx.x]));
  open_batch[threadIdx.x].clear();
}

template <int kPending, int kCount>
void await_products(float (&)[kCount]) {
  for (auto& own = batches[threadIdx.x]; own.size() > kPending; own.pop_front()) {
    for (auto& product : own.front()) product();
  }
}

struct Matrix {
  unsigned address, slab_bytes;
};

inline Matrix describe(unsigned address, unsigned slab_bytes) { return {address, slab_bytes}; }
inline Matrix skip_bytes(Matrix matrix, int bytes) { return {matrix.address + bytes, matrix.slab_bytes}; }

inline float element(Matrix matrix, int row, int col) {
  return static_cast<float>(swizzled(matrix.address + col / 64 * matrix.slab_bytes + 128 * row + 2 * (col % 64)));
}

// `left(row, step)` has the warp's 16 rows, and `right(step, col)` all columns.
template <int kCount, class Left, class Right>
void enqueue(float (&sums)[kCount], Left left, Right right, bool adds) {
  open_batch[threadIdx.x].push_back([=, &sums, lane = threadIdx.x % 32] {
    for (int i = 0; i < kCount; ++i) {
      double sum = adds ? sums[i] : 0;
      for (int step = 0; step < 16; ++step) {
        sum += left(lane / 4 + i / 2 % 2 * 8, step) * right(step, i / 4 * 8 + lane % 4 * 2 + i % 2);
      }
      sums[i] = sum;
    }
  });
}

template <int kCount>
void multiply_transposed(float (&sums)[kCount], Matrix left, Matrix right, int adds) {
  const int first_row = threadIdx.x / 32 % 4 * 16;
  enqueue(
      sums, [=](int row, int step) { return element(left, first_row + row, step); },
      [=](int step, int col) { return element(right, col, step); }, adds);
}

template <int kCount>
void multiply(float (&sums)[kCount], unsigned (&left)[4], Matrix right, int adds) {
  std::array<Element, 8> own;
  std::memcpy(own.data(), left, sizeof left);
  enqueue(
      sums,
      [lanes = host::exchange(own)](int row, int step) {
        return static_cast<float>(lanes[row % 8 * 4 + step % 8 / 2][step / 8 * 4 + row / 8 * 2 + step % 2]);
      },
      [=](int step, int col) { return element(right, step, col); }, adds);
}

}  // namespace hopper
