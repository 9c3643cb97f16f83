// Which keys each query may see, under a causal rule or a mask of queries by keys.
//
// A row of a language model's mask is nearly always one run of keys. So a panel of queries skips the keys outside all
// of its runs, compares indices at their ends, and reads the mask again only for a row with holes.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "parallel.h"
#include "tile.h"

namespace mmk {

class Limits {
 public:
  struct Run {
    int32_t first, end;
    const uint8_t* holes;  // the mask's row, if it hides any key of the run
  };

  // mask is [B or 1, queries, keys], or absent.
  Limits(In mask, bool is_causal, int64_t keys)
      : is_causal_(is_causal), keys_(keys), queries_(mask.size[1]), runs_(mask.size[0] * queries_) {
    parallel_ranges(runs_.size(), row_grain(keys / 8), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) runs_[i] = scan(mask.at<uint8_t>(i / queries_, i % queries_));
    });
  }

  explicit operator bool() const { return is_causal_ || !runs_.empty(); }

  Run at(int64_t batch, int64_t query) const {
    if (runs_.empty()) return {0, static_cast<int32_t>(std::min(query + 1, keys_)), nullptr};
    return runs_[(batch * queries_ + query) % runs_.size()];
  }

 private:
  Run scan(const uint8_t* row) const {
    const auto is_blank = [&](int64_t at) {
      uint64_t eight;
      std::memcpy(&eight, row + at, sizeof eight);
      return eight == 0;
    };
    int32_t first = 0, end = keys_;
    while (end - first >= 8 && is_blank(first)) first += 8;
    while (end - first >= 8 && is_blank(end - 8)) end -= 8;
    while (first < end && !row[first]) ++first;
    while (first < end && !row[end - 1]) --end;
    return {first, end, std::memchr(row + first, 0, end - first) ? row : nullptr};
  }

  const bool is_causal_;
  const int64_t keys_, queries_;
  std::vector<Run> runs_;
};

// The limits of one panel's queries.
class PanelLimits {
 public:
  int64_t first = 0, end = 0;  // the keys that any of them sees, from the start of a tile

  void set(const Limits& limits, int64_t batch, int64_t query, int64_t count, int64_t keys) {
    is_limited_ = bool{limits}, first = 0, end = keys;
    if (!is_limited_) return;
    first = keys, end = 0, common_first_ = 0, common_end_ = keys, has_holes_ = false;
    for (int64_t i = 0; i < kPanel; ++i) {
      const Limits::Run run = limits.at(batch, query + std::min(i, count - 1));
      firsts_[i / kLanes][i % kLanes] = run.first, ends_[i / kLanes][i % kLanes] = run.end, holes_[i] = run.holes;
      common_first_ = std::max(common_first_, run.first), common_end_ = std::min(common_end_, run.end);
      has_holes_ |= run.holes != nullptr;
      if (run.first < run.end) first = std::min<int64_t>(first, run.first), end = std::max<int64_t>(end, run.end);
    }
    first = first / kTileRows * kTileRows;
  }

  // Minus infinity, whose weight is zero, replaces the scores of the hidden keys among these `count`.
  bool hide(float* scores, int64_t key, int64_t count, int vectors) const {
    count = round_up(count, kTileRows);
    if (!is_limited_ || (!has_holes_ && common_first_ <= key && key + count <= common_end_)) return false;
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    for (int64_t j = 0; j < count; ++j) {
      const Bits index = Bits{} + static_cast<uint32_t>(key + j);
      for (int v = 0; v < vectors; ++v) {
        float* const row = scores + j * kPanel + v * kLanes;
        store(row, index - firsts_[v] < ends_[v] - firsts_[v] ? load(row) : splat(kHidden));
      }
    }
    for (int64_t i = 0; has_holes_ && i < vectors * kLanes; ++i) {
      for (int64_t j = 0; holes_[i] && j < std::min(count, end - key); ++j) {
        if (!holes_[i][key + j]) scores[j * kPanel + i] = kHidden;
      }
    }
    return true;
  }

  // Zero in the lanes whose queries see no key.
  Vec where_any(int v, Vec x) const {
    if (!is_limited_) return end ? x : Vec{};
    return firsts_[v] < ends_[v] ? x : Vec{};
  }

 private:
  bool is_limited_ = false, has_holes_ = false;
  int32_t common_first_ = 0, common_end_ = 0;  // the keys that all of them see
  Bits firsts_[kPanelVectors], ends_[kPanelVectors];
  const uint8_t* holes_[kPanel];
};

}  // namespace mmk
