// The Python extension. It holds no kernels: each instruction set has a library of its own, so the
// linker can never hand an AVX-512 copy of an inline function to a CPU that lacks it.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "kernels.h"
#include "tensor_caster.h"

namespace py = pybind11;

namespace pybind11::detail {

template <>
struct type_caster<mmk::GridRun> {
  PYBIND11_TYPE_CASTER(mmk::GridRun, const_name("tuple[int, int, int, int]"));

  bool load(handle source, bool) {
    std::tie(value.first_cell, value.first_token, value.height, value.width) =
        source.cast<std::tuple<long long, long long, int, int>>();
    return true;
  }
};

template <>
struct type_caster<mmk::DecoderSettings> {
  PYBIND11_TYPE_CASTER(mmk::DecoderSettings, const_name("tuple[float, float, float, float, float, int]"));

  bool load(handle source, bool) {
    std::tie(value.attention_epsilon, value.q_epsilon, value.k_epsilon, value.mlp_epsilon, value.scale,
             value.activation) = source.cast<std::tuple<float, float, float, float, float, int>>();
    return true;
  }
};

}  // namespace pybind11::detail

namespace {

void* find_symbol(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = handle ? dlsym(handle, name) : nullptr;
  if (!symbol) throw py::import_error(dlerror());
  return symbol;
}

py::dict open_kernels(const std::string& library, const std::string& libtorch_cpu, const py::capsule& exchange) {
  mmk::dlpack::connect(exchange);
  mmk::ThreadPool pool;
  pool.parallel_for = reinterpret_cast<decltype(pool.parallel_for)>(find_symbol(libtorch_cpu, "torch_parallel_for"));
  pool.get_num_threads =
      reinterpret_cast<decltype(pool.get_num_threads)>(find_symbol(libtorch_cpu, "torch_get_num_threads"));
  const mmk::Kernels* kernels =
      reinterpret_cast<decltype(&mmkernels_open)>(find_symbol(library, "mmkernels_open"))(pool);
  py::dict functions;
#define MMK_BIND(name, ...) \
  functions[#name] = py::cpp_function(kernels->name, py::call_guard<py::gil_scoped_release>());
  MMK_KERNELS(MMK_BIND)
#undef MMK_BIND
  return functions;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"portable"};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return names;
  }
  names.push_back("avx512");
  if (__builtin_cpu_supports("avx512bf16")) names.push_back("avx512_bf16");
#endif
  return names;
}

void prefer_huge_pages([[maybe_unused]] size_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  // All of it, so that neighbours on the heap can share the huge page between them.
  static const size_t page = sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(address - address % page), bytes + address % page, MADV_HUGEPAGE);  // only a hint
#endif
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("instruction_sets", &instruction_sets, "The builds this CPU can run, fastest last.");
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("open_kernels", &open_kernels, "Load one build and return its kernels by name.");
}
