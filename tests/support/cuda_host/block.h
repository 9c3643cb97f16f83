// A block's threads on the host. Each runs until it must wait for another, so a missing wait shows as a wrong value.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

static struct {
  unsigned x, y;
} gridDim, blockIdx, blockDim, threadIdx;

namespace host {

struct Thread {
  static constexpr size_t kStackBytes = 1 << 17;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  ucontext_t context;
  std::function<bool()> may_go_on;
  bool has_ended = false;
};

// Threads that wait for each other, again and again.
struct Meeting {
  unsigned arrived = 0, round = 0;

  void arrive(unsigned expected) {
    if (++arrived == expected) arrived = 0, ++round;
  }
};

static std::vector<unsigned char> shared;
static Meeting block_meetings[16], warp_meetings[32];
static ucontext_t scheduler;
static Thread* running;
static std::function<void()> kernel;

static void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  running->may_go_on = std::move(condition);
  swapcontext(&running->context, &scheduler);
}

static void meet(Meeting& meeting, unsigned expected) {
  const unsigned round = meeting.round;
  meeting.arrive(expected);
  wait_until([&] { return meeting.round != round; });
}

// Each lane of a warp gives a value, and gets them all.
template <class T>
std::vector<T> exchange(T own) {
  static T given[1024];
  const unsigned warp = threadIdx.x / 32;
  given[threadIdx.x] = own;
  meet(warp_meetings[warp], 32);
  std::vector<T> all(given + 32 * warp, given + 32 * warp + 32);
  meet(warp_meetings[warp], 32);
  return all;
}

static bool run_block(std::function<void()> body, unsigned shared_bytes) {
  const unsigned count = blockDim.x * blockDim.y;
  if (shared_bytes == 0) {  // the kernels without shared memory never wait
    for (unsigned i = 0; i < count; ++i) threadIdx = {i % blockDim.x, i / blockDim.x}, body();
    return true;
  }
  shared.assign(shared_bytes, 0xff);  // NaN in every type
  std::fill_n(block_meetings, 16, Meeting{});
  kernel = std::move(body);
  std::vector<Thread> threads(count);
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack.get();
    thread.context.uc_stack.ss_size = Thread::kStackBytes;
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, [] { kernel(), running->has_ended = true; }, 0);
  }
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (unsigned i = 0; i < count; ++i) {
      running = &threads[i], threadIdx = {i, 0};
      if (running->has_ended || (running->may_go_on && !running->may_go_on())) continue;
      swapcontext(&scheduler, &running->context);
      has_moved = true;
    }
  }
  return std::all_of(threads.begin(), threads.end(), [](const Thread& thread) { return thread.has_ended; });
}

}  // namespace host

using std::min;

static float __fdividef(float a, float b) { return a / b; }
static void __syncwarp() { host::meet(host::warp_meetings[threadIdx.x / 32], 32); }
static void __syncthreads() { host::meet(host::block_meetings[0], blockDim.x); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return host::exchange(value)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return host::exchange(value)[threadIdx.x % 32 ^ mask];
}
