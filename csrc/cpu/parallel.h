// Runs work on torch's threads, so torch.set_num_threads applies and no second pool competes.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>

#include "../kernels.h"

namespace mmk {

extern ThreadPool thread_pool;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline int64_t thread_count() {
  uint32_t count = 1;
  thread_pool.get_num_threads(&count);
  return count;
}

// Calls body(begin, end) on disjoint ranges that cover [0, count), at most one range a thread.
template <class Body>
void parallel_ranges(int64_t count, int64_t grain, Body body) {
  if (count <= 0) return;
  if (count <= grain) return body(0, count);
  struct Job {
    Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } job{body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      job.body(begin, end);
    } catch (...) {  // torch's C interface would swallow the cause
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  };
  if (thread_pool.parallel_for(0, count, grain, run, &job) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (job.error) std::rethrow_exception(job.error);
}

// The grain for rows of this many elements: less work than this is not worth waking a thread.
constexpr int64_t row_grain(int64_t elements) { return 32768 / (elements + 1) + 1; }

// For tasks of uneven cost. Each thread makes one worker, which owns its scratch memory, and feeds
// it tasks from a shared counter.
template <class MakeWorker>
void parallel_tasks(int64_t count, int64_t grain, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  parallel_ranges(count, grain, [&](int64_t, int64_t) {
    auto worker = make_worker();
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < count;) worker(task);
  });
}

}  // namespace mmk
