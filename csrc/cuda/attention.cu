// Attention's forward pass without a mask, for sm_90.
//
// Blocks stay on their multiprocessors and take items in turn. An item is a few tiles of 64 queries of one head, one
// for each computing warpgroup, so they share every key that is loaded. Three threads of one more warpgroup feed rings
// of queries, keys and values by TMA. They run ahead into the next item, which hides its start: at a tower's lengths an
// item has only a few steps. The partial tile of keys comes first, and is only as wide as it must be.
//
// ops/attention/hopper.py defines the MMK_ constants.
#include <hopper.h>

using namespace hopper;

constexpr int kHeadDim = MMK_HEAD_DIM, kGroups = MMK_GROUPS, kKeys = MMK_KEYS, kPartialKeys = MMK_PARTIAL_KEYS;
constexpr bool kOverlap = MMK_OVERLAP;  // a warpgroup does one tile's softmax during its own product of the last tile
constexpr bool kTurns = MMK_TURNS;      // the warpgroups start their products in turn, so that they stay out of step
constexpr int kRows = 64, kDepthSteps = (kHeadDim + 15) / 16, kSlabs = (kHeadDim + 63) / 64;
constexpr int kQuerySlabBytes = kRows * 128, kKeySlabBytes = kKeys * 128, kQueryTileBytes = kSlabs * kQuerySlabBytes;

struct Job {
  TensorMap q, k, v;
  unsigned* out;  // pairs of elements, which its strides count
  float *largest, *log_total;
  long long out_batch_stride, out_head_stride, out_token_stride;
  int heads, length, items_per_head, items;
  float rate;  // the scale, for powers of two
};

// Slots of shared memory that one thread fills and all computing warps read. Each thread keeps its own place.
template <int kSlots, int kSlotBytes>
struct Ring {
  static constexpr int kBytes = kSlots * kSlotBytes, kBarrierBytes = 16 * kSlots;
  unsigned memory, barriers, count = 0;

  MMK_INLINE unsigned address() const { return memory + count % kSlots * kSlotBytes; }
  MMK_INLINE unsigned filled() const { return barriers + count % kSlots * 16; }
  MMK_INLINE unsigned emptied() const { return filled() + 8; }

  MMK_INLINE void init() const {
    for (int slot = 0; slot < kSlots; ++slot) {
      barrier_init(barriers + 16 * slot, 1);
      barrier_init(barriers + 16 * slot + 8, 4 * kGroups);
    }
  }
  MMK_INLINE void claim(int bytes) const {
    barrier_wait(emptied(), ~(count / kSlots) & 1);
    barrier_expect(filled(), bytes);
  }
  MMK_INLINE void await() const { barrier_wait(filled(), count / kSlots & 1); }
  MMK_INLINE void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(emptied());
    ++count;
  }
};

using QueryRing = Ring<MMK_QUERY_SLOTS, kGroups * kQueryTileBytes>;
using KeyRing = Ring<MMK_KEY_SLOTS, kSlabs * kKeySlabBytes>;

struct Item {
  int index, batch, head, first_tile, tiles;  // `index` counts the heads of all batch entries

  MMK_INLINE Item(const Job& job, unsigned number) {
    const unsigned parts = job.items_per_head, all_tiles = (job.length + kRows - 1) / kRows;
    index = number / parts;
    batch = index / static_cast<unsigned>(job.heads);
    head = index - batch * job.heads;
    // A head's first parts may have one more tile. They go round, so that no block always gets one.
    const unsigned part = (number + index * parts / gridDim.x) % parts;
    const unsigned least = all_tiles / parts, larger = all_tiles % parts;
    first_tile = part * least + min(part, larger);
    tiles = least + (part < larger);
  }
};

MMK_INLINE int whole_key_tiles(const Job& job) { return (job.length - 1) / kKeys; }

MMK_INLINE void load_queries(const Job& job, QueryRing ring) {
  for (int number = blockIdx.x; number < job.items; number += gridDim.x, ++ring.count) {
    const Item item(job, number);
    ring.claim(item.tiles * kQueryTileBytes);
    for (int tile = 0; tile < item.tiles; ++tile) {
      for (int slab = 0; slab < kSlabs; ++slab) {
        load_box(ring.address() + tile * kQueryTileBytes + slab * kQuerySlabBytes, job.q, ring.filled(), 64 * slab,
                 (item.first_tile + tile) * kRows, item.head, item.batch);
      }
    }
  }
}

MMK_INLINE void load_keys_or_values(const Job& job, const TensorMap& map, KeyRing ring) {
  for (int number = blockIdx.x; number < job.items; number += gridDim.x) {
    const Item item(job, number);
    for (int tile = whole_key_tiles(job); tile >= 0; --tile, ++ring.count) {
      ring.claim(kSlabs * kKeySlabBytes);
      for (int slab = 0; slab < kSlabs; ++slab) {
        load_box(ring.address() + slab * kKeySlabBytes, map, ring.filled(), 64 * slab, tile * kKeys, item.head,
                 item.batch);
      }
    }
  }
}

// A thread's share of a tile, as hopper.h lays it out. No product reads these zeros, but without them ptxas holds the
// registers from the kernel's start.
template <int kWidth>
struct Scores {
  float at[kWidth / 2] = {};
};

template <int kWidth>
struct Weights {
  unsigned at[kWidth / 16][4];
};

template <int kWidth>
MMK_INLINE Weights<kWidth> rounded(const Scores<kWidth>& scores) {
  Weights<kWidth> weights;
#pragma unroll
  for (int i = 0; i < kWidth / 4; ++i) weights.at[i / 4][i % 4] = pack(scores.at[2 * i], scores.at[2 * i + 1]);
  return weights;
}

template <int kWidth>
MMK_INLINE void start_scores(Scores<kWidth>& scores, unsigned queries, const KeyRing& keys) {
  keys.await();
  begin_products();
  const Matrix left = describe(queries, kQuerySlabBytes), right = describe(keys.address(), kKeySlabBytes);
#pragma unroll
  for (int step = 0; step < kDepthSteps; ++step) {
    multiply_transposed(scores.at, skip_bytes(left, step / 4 * kQuerySlabBytes + step % 4 * 32),
                        skip_bytes(right, step / 4 * kKeySlabBytes + step % 4 * 32), step > 0);
  }
  end_products();
}

// The online softmax of a thread's two rows. Four neighbouring lanes share each row.
struct Rows {
  float out[8 * kDepthSteps] = {};
  float largest[2] = {-3.4e38f, -3.4e38f}, total[2] = {}, decay[2] = {};

  // Turns scores into weights. Subtracting before scaling keeps the largest exactly 1, however large the logits are.
  template <int kWidth>
  MMK_INLINE void weigh(Scores<kWidth>& scores, float rate) {
    float peak[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = largest[row], odd = largest[row];
#pragma unroll
      for (int i = 2 * row; i < kWidth / 2; i += 4) {
        even = fmaxf(even, scores.at[i]);
        odd = fmaxf(odd, scores.at[i + 1]);
      }
      peak[row] = fmaxf(even, odd);
      peak[row] = fmaxf(peak[row], __shfl_xor_sync(~0u, peak[row], 1));
      peak[row] = fmaxf(peak[row], __shfl_xor_sync(~0u, peak[row], 2));
      decay[row] = power_of_two((largest[row] - peak[row]) * rate);
      largest[row] = peak[row];
      total[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      scores.at[i] = power_of_two((scores.at[i] - peak[i / 2 % 2]) * rate);
      total[i / 2 % 2] += scores.at[i];
    }
  }

  template <bool kAdds, int kWidth>
  MMK_INLINE void start_output(Weights<kWidth>& weights, const KeyRing& values) {
    if constexpr (kAdds) {
#pragma unroll
      for (int i = 0; i < 8 * kDepthSteps; ++i) out[i] *= decay[i / 2 % 2];
    }
    values.await();
    pin(out);
    begin_products();
    const Matrix right = describe(values.address(), kKeySlabBytes);
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      multiply(out, weights.at[step], skip_bytes(right, step * 16 * 128), kAdds || step > 0);
    }
    end_products();
  }

  MMK_INLINE void finish_output(KeyRing& values) {
    await_products<0>(out);
    values.release();
  }

  MMK_INLINE void store(const Job& job, const Item& item, int first_token) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float sum = total[row] + __shfl_xor_sync(~0u, total[row], 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      const int token = first_token + 8 * row + lane / 4;
      if (token >= job.length) continue;
      if (sum == 0) sum = 1;  // every logit is minus infinity
      const float share = __fdividef(1, sum);
      unsigned* target =
          job.out + item.batch * job.out_batch_stride + item.head * job.out_head_stride + token * job.out_token_stride;
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) {
        target[4 * i + lane % 4] = pack(out[4 * i + 2 * row] * share, out[4 * i + 2 * row + 1] * share);
      }
      if (lane % 4 == 0) {
        const long long at = static_cast<long long>(item.index) * job.length + token;
        job.largest[at] = largest[row];
        job.log_total[at] = log_of_two(sum);
      }
    }
  }
};

// What a computing warp does.
struct Worker {
  const Job& job;
  const int group, warp;
  QueryRing queries;
  KeyRing keys, values;

  MMK_INLINE unsigned own_queries() const { return queries.address() + group * kQueryTileBytes; }
  MMK_INLINE int first_token(const Item& item) const { return (item.first_tile + group) * kRows + 16 * warp; }

  MMK_INLINE void take_turn() const {
    if constexpr (kTurns) await_turn(group);
  }
  MMK_INLINE void pass_turn() const {
    if constexpr (kTurns) give_turn(group + 1 == kGroups ? 0 : group + 1);
  }

  MMK_INLINE Weights<kPartialKeys> weigh_partial_tile(Rows& rows) {
    Scores<kPartialKeys> scores;
    start_scores(scores, own_queries(), keys);
    await_products<0>(scores.at);
    keys.release();
    const int real_keys = job.length - whole_key_tiles(job) * kKeys - threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = kPartialKeys / 2 - 8; i < kPartialKeys / 2; ++i) {
      if (i / 4 * 8 + i % 2 >= real_keys) scores.at[i] = minus_infinity();
    }
    rows.weigh(scores, job.rate);
    return rounded(scores);
  }

  template <bool kAdds, int kWidth>
  MMK_INLINE Weights<kKeys> overlapped_step(Rows& rows, Weights<kWidth>& earlier) {
    Scores<kKeys> scores;
    take_turn();
    start_scores(scores, own_queries(), keys);
    rows.start_output<kAdds>(earlier, values);
    pass_turn();
    await_products<1>(scores.at);
    keys.release();
    rows.weigh(scores, job.rate);
    pin(scores.at);
    values
        .await();  // This is long over, but ptxas would move the next wait before the softmax, and can't cross a loop.
    rows.finish_output(values);
    return rounded(scores);
  }

  MMK_INLINE void plain_step(Rows& rows, bool has_tokens) {
    Scores<kKeys> scores;
    take_turn();
    start_scores(scores, own_queries(), keys);
    pass_turn();
    await_products<0>(scores.at);
    keys.release();
    if (has_tokens) rows.weigh(scores, job.rate);
    Weights<kKeys> weights = rounded(scores);
    rows.start_output<true>(weights, values);
    rows.finish_output(values);
  }

  MMK_INLINE void sweep(Rows& rows, bool has_tokens) {
    Weights<kPartialKeys> first = weigh_partial_tile(rows);
    if constexpr (kOverlap) {
      Weights<kKeys> weights = overlapped_step<false>(rows, first);
#pragma unroll 1
      for (int tile = 1; tile < whole_key_tiles(job); ++tile) weights = overlapped_step<true>(rows, weights);
      queries.release();
      rows.start_output<true>(weights, values);
      rows.finish_output(values);
    } else {
      rows.start_output<false>(first, values);
      rows.finish_output(values);
#pragma unroll 1
      for (int tile = 0; tile < whole_key_tiles(job); ++tile) plain_step(rows, has_tokens);
      queries.release();
    }
  }

  MMK_INLINE void sit_out() {
    queries.release();
    for (int tile = 0; tile <= whole_key_tiles(job); ++tile) {
      if (tile > 0) take_turn(), pass_turn();
      keys.await(), keys.release();
      values.await(), values.release();
    }
  }

  MMK_INLINE void run() {
    if (group == kGroups - 1) pass_turn();
    for (int number = blockIdx.x; number < job.items; number += gridDim.x) {
      const Item item(job, number);
      queries.await();
      if (group >= item.tiles) {
        sit_out();
        continue;
      }
      Rows rows;
      sweep(rows, first_token(item) < job.length);
      pin(number);  // working the item out again costs less than the registers to keep it
      const Item again(job, number);
      rows.store(job, again, first_token(again));
    }
    if (group == 0) take_turn();  // which the last warpgroup has left open
  }
};

constexpr int kThreads = 128 * (kGroups + 1), kLoaderRegisters = 32;
constexpr int kStartRegisters = 65536 / (kThreads * MMK_BLOCKS) / 8 * 8;
constexpr int kWorkerRegisters = (kStartRegisters * (kGroups + 1) - kLoaderRegisters) / kGroups / 8 * 8;

extern "C" __global__ void __launch_bounds__(kThreads, MMK_BLOCKS)
    hopper_attention_forward(const __grid_constant__ Job job) {
  const unsigned memory = shared_memory(), barriers = memory + QueryRing::kBytes + 2 * KeyRing::kBytes;
  const QueryRing queries{memory, barriers};
  const KeyRing keys{memory + QueryRing::kBytes, barriers + QueryRing::kBarrierBytes};
  const KeyRing values{keys.memory + KeyRing::kBytes, keys.barriers + KeyRing::kBarrierBytes};
  if (threadIdx.x == 0) queries.init();
  if (threadIdx.x == 32) keys.init();
  if (threadIdx.x == 64) values.init();
  __syncthreads();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that all lanes agree
  if (warp < 4) {
    shrink_registers<kLoaderRegisters>();
    if (threadIdx.x == 0) load_queries(job, queries);
    if (threadIdx.x == 32) load_keys_or_values(job, job.k, keys);
    if (threadIdx.x == 64) load_keys_or_values(job, job.v, values);
  } else {
    grow_registers<kWorkerRegisters>();
    Worker{job, warp / 4 - 1, warp % 4, queries, keys, values}.run();
  }
}
