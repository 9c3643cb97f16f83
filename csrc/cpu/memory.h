// Scratch memory, and fetching ahead.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace mmk {

// Uninitialised floats, aligned to a cache line. A thread keeps the blocks it used last, since malloc gives large ones
// back to the system and faulting them in again can take as long as the kernel.
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    if (count == 0) return;
    std::vector<Block>& blocks = spare();
    const auto fits = std::find_if(blocks.rbegin(), blocks.rend(), [&](const Block& block) {
      return count <= block.count && block.count <= 2 * count;
    });
    if (fits == blocks.rend()) {
      block_ = {std::unique_ptr<float[]>(new float[count + 15]), count};
    } else {
      block_ = std::move(*fits);
      blocks.erase(fits.base() - 1);
    }
    data_ = block_.floats.get() + -reinterpret_cast<uintptr_t>(block_.floats.get()) % 64 / sizeof(float);
  }

  Scratch(Scratch&&) = default;

  ~Scratch() {
    if (!block_.floats || block_.count > kKeptFloats) return;
    std::vector<Block>& blocks = spare();
    int64_t total = block_.count;
    for (const Block& block : blocks) total += block.count;
    while (total > kKeptFloats || blocks.size() == kKeptBlocks) {
      total -= blocks.front().count;
      blocks.erase(blocks.begin());
    }
    blocks.push_back(std::move(block_));
  }

  operator float*() const { return data_; }

 private:
  struct Block {
    std::unique_ptr<float[]> floats;
    int64_t count = 0;
  };

#if defined(__SANITIZE_ADDRESS__)
  static constexpr int64_t kKeptFloats = 0;  // a roomier block would hide an overrun
#else
  static constexpr int64_t kKeptFloats = 4 << 20;
#endif
  static constexpr size_t kKeptBlocks = 32;

  static std::vector<Block>& spare() {
    thread_local std::vector<Block> blocks;
    blocks.reserve(kKeptBlocks);  // so that the destructor never allocates
    return blocks;
  }

  Block block_;
  float* data_ = nullptr;
};

// Runs of bytes at a fixed pitch, such as a block of a matrix.
struct Region {
  const void* data = nullptr;
  int64_t runs = 0, run_bytes = 0, pitch_bytes = 0;
};

// Asks for a region's cache lines in L2, a share at each call.
class Prefetcher {
 public:
  Prefetcher(Region region, int64_t calls)
      : run_(static_cast<const char*>(region.data)),
        region_(region),
        share_(ceil_div(region.runs * ceil_div(region.run_bytes, 64), calls)) {}

  MMK_INLINE void operator()() {
    for (int64_t i = 0; i < share_ && region_.runs > 0; ++i) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      if ((offset_ += 64) >= region_.run_bytes) offset_ = 0, run_ += region_.pitch_bytes, --region_.runs;
    }
  }

 private:
  const char* run_ = nullptr;
  Region region_;
  int64_t share_ = 0, offset_ = 0;
};

}  // namespace mmk
