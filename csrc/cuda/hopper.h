// The instructions of sm_90 that C++ has no words for: barriers in shared memory, the copy engine (TMA) and wgmma.
// Shared memory is named by 32-bit addresses. The launcher defines MMK_BF16 as 1 or 0, for fp16.
#pragma once

#define MMK_INLINE __device__ __forceinline__

#if MMK_BF16
#define MMK_TYPE "bf16"
#else
#define MMK_TYPE "f16"
#endif

namespace hopper {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// The start of the block's dynamic shared memory.
MMK_INLINE unsigned shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<unsigned>(__cvta_generic_to_shared(memory));
}

MMK_INLINE void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

MMK_INLINE void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until the copy engine has delivered `bytes`.
MMK_INLINE void barrier_expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase of this parity is over.
MMK_INLINE void barrier_wait(unsigned barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// One warpgroup waits for a turn, and another gives it. They are numbered from 0 to 14.
MMK_INLINE void await_turn(int turn) { asm volatile("bar.sync %0, 256;" ::"r"(1 + turn) : "memory"); }
MMK_INLINE void give_turn(int turn) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + turn) : "memory"); }

// Copies the map's box at these coordinates, innermost first. What lies outside the tensor comes as zeros.
MMK_INLINE void load_box(unsigned target, const TensorMap& map, unsigned barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Registers move between a block's warpgroups: those that only load give theirs to those that compute.
template <int kCount>
MMK_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
MMK_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

MMK_INLINE float minus_infinity() { return __int_as_float(0xff800000); }
MMK_INLINE float log_of_two(float x) { return __log2f(x); }

MMK_INLINE float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Two elements in one register, as they lie in memory.
MMK_INLINE unsigned pack(float first, float second) {
  unsigned pair;
  asm("cvt.rn." MMK_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Products run in the background. Call `begin_products` before a batch of them, and `end_products` after it.
MMK_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MMK_INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of `sums` across this point.
template <int kCount>
MMK_INLINE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Keeps the compiler from holding on to what it has worked out from `value`.
MMK_INLINE void pin(int& value) { asm volatile("" : "+r"(value)); }

// Waits for all but the last kPending batches, after which `sums` may be read.
template <int kPending, int kCount>
MMK_INLINE void await_products(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sums);
}

// A matrix as `load_box` leaves it: slabs of 64 columns, whose rows are 128 swizzled bytes.
using Matrix = unsigned long long;

MMK_INLINE Matrix describe(unsigned address, unsigned slab_bytes) {
  constexpr unsigned long long kSwizzled = 1ull << 62, kEightRows = 1024;
  return kSwizzled | kEightRows >> 4 << 32 | (address >> 4 | slab_bytes >> 4 << 16);
}

MMK_INLINE Matrix skip_bytes(Matrix matrix, int bytes) { return matrix + bytes / 16; }

// An instruction names each of its registers, so each width has its own text. Operands 0 to 5 are not sums.
// clang-format off
#define MMK_EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                     "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define MMK_NAMES_16 "%6, %7, %8, %9, %10, %11, %12, %13"
#define MMK_NAMES_32 MMK_NAMES_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define MMK_NAMES_48 MMK_NAMES_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define MMK_NAMES_64 MMK_NAMES_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define MMK_NAMES_80 MMK_NAMES_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define MMK_NAMES_96 MMK_NAMES_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define MMK_NAMES_112 MMK_NAMES_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define MMK_NAMES_128 MMK_NAMES_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define MMK_NAMES_144 MMK_NAMES_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define MMK_NAMES_160 MMK_NAMES_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define MMK_NAMES_176 MMK_NAMES_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define MMK_NAMES_192 MMK_NAMES_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define MMK_SUMS_16 MMK_EIGHT(0)
#define MMK_SUMS_32 MMK_SUMS_16, MMK_EIGHT(8)
#define MMK_SUMS_48 MMK_SUMS_32, MMK_EIGHT(16)
#define MMK_SUMS_64 MMK_SUMS_48, MMK_EIGHT(24)
#define MMK_SUMS_80 MMK_SUMS_64, MMK_EIGHT(32)
#define MMK_SUMS_96 MMK_SUMS_80, MMK_EIGHT(40)
#define MMK_SUMS_112 MMK_SUMS_96, MMK_EIGHT(48)
#define MMK_SUMS_128 MMK_SUMS_112, MMK_EIGHT(56)
#define MMK_SUMS_144 MMK_SUMS_128, MMK_EIGHT(64)
#define MMK_SUMS_160 MMK_SUMS_144, MMK_EIGHT(72)
#define MMK_SUMS_176 MMK_SUMS_160, MMK_EIGHT(80)
#define MMK_SUMS_192 MMK_SUMS_176, MMK_EIGHT(88)
#define MMK_PRODUCT(N, operands) \
  if constexpr (kCount == N / 2) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %5, 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." \
                 MMK_TYPE "." MMK_TYPE " {" MMK_NAMES_##N "}, " operands "; }" : MMK_OPERANDS, MMK_SUMS_##N);
#define MMK_ANY_PRODUCT(operands) \
  static_assert(kCount % 8 == 0 && kCount <= 96); \
  MMK_PRODUCT(16, operands) MMK_PRODUCT(32, operands) MMK_PRODUCT(48, operands) MMK_PRODUCT(64, operands) \
  MMK_PRODUCT(80, operands) MMK_PRODUCT(96, operands) MMK_PRODUCT(112, operands) MMK_PRODUCT(128, operands) \
  MMK_PRODUCT(144, operands) MMK_PRODUCT(160, operands) MMK_PRODUCT(176, operands) MMK_PRODUCT(192, operands)
// clang-format on

// A warpgroup's product has 64 rows, 2 * kCount columns and a depth of 16. Warp w holds rows 16 w to 16 w + 15, and its
// lane l has in sums[i] row l / 4 + 8 (i / 2 % 2) of them, at column 8 (i / 4) + 2 (l % 4) + i % 2.

// sums (+)= left @ right.T
template <int kCount>
MMK_INLINE void multiply_transposed(float (&sums)[kCount], Matrix left, Matrix right, int adds) {
  int unused = 0;
#define MMK_OPERANDS "+l"(left), "+r"(unused), "+r"(unused), "+r"(unused), "+l"(right), "+r"(adds)
  MMK_ANY_PRODUCT("%0, %4, adds, 1, 1, 0, 0")
#undef MMK_OPERANDS
}

// sums (+)= left @ right, where `left` is in registers: 16 columns of an earlier product, packed.
template <int kCount>
MMK_INLINE void multiply(float (&sums)[kCount], unsigned (&left)[4], Matrix right, int adds) {
#define MMK_OPERANDS "+r"(left[0]), "+r"(left[1]), "+r"(left[2]), "+r"(left[3]), "+l"(right), "+r"(adds)
  MMK_ANY_PRODUCT("{%0, %1, %2, %3}, %4, adds, 1, 1, 1")
#undef MMK_OPERANDS
}

}  // namespace hopper
