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

// Runs of bytes at a fixed pitch, such as a block of a matrix. `picks`, if given, lists which runs.
struct Region {
  const void* data = nullptr;
  int64_t runs = 0, run_bytes = 0, pitch_bytes = 0;
  const int32_t* picks = nullptr;
};

// Asks for a region's cache lines, a share at each call.
class Prefetcher {
 public:
  Prefetcher(Region region, int64_t calls) : region_(region), share_(ceil_div(region.runs, calls)) {}

  MMK_INLINE void operator()() {
    for (const int64_t end = std::min(next_ + share_, region_.runs); next_ < end; ++next_) {
      const char* const run =
          static_cast<const char*>(region_.data) + (region_.picks ? region_.picks[next_] : next_) * region_.pitch_bytes;
      for (int64_t offset = 0; offset < region_.run_bytes; offset += 64) __builtin_prefetch(run + offset);
    }
  }

 private:
  const Region region_;
  const int64_t share_;
  int64_t next_ = 0;
};

}  // namespace mmk
