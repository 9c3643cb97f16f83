# Builds mmkernels/_native: the Python extension, one kernel library per instruction set, and a copy of
# the CUDA sources that NVRTC compiles at first use. Needs neither torch nor nvcc.
cmake_minimum_required(VERSION 3.24)
project(mmkernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _C DESTINATION .)

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)

function(add_kernels name)
  add_library(kernels_${name} MODULE ${kernel_sources})
  # Scratch memory is reread as words of another type, hence no strict aliasing.
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  set_target_properties(kernels_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)  # parse the headers once
  install(TARGETS kernels_${name} DESTINATION .)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DMMK_AVX512)
  add_kernels(avx2 ${avx2} -DMMK_AVX2)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_bf16 ${avx512} -mavx512bf16 -DMMK_AVX512_BF16)
endif()

install(FILES csrc/window_geometry.h DESTINATION .)
install(DIRECTORY csrc/cuda DESTINATION .)
