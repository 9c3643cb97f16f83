// The entry point of one instruction set's library.
#include "parallel.h"

namespace mmk {
ThreadPool thread_pool;
}

const mmk::Kernels* mmkernels_open(mmk::ThreadPool pool) {
#define MMK_ENTRY(name, ...) mmk::name,
  static const mmk::Kernels kernels{MMK_KERNELS(MMK_ENTRY)};
  mmk::thread_pool = pool;
  return &kernels;
}
