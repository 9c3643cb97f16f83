// Dropout's mask from torch's own stream of random numbers. torch runs its Mersenne Twister a word at a time; the loops
// here take a block at a time, which the compiler vectorises.
#include <cmath>

#include "parallel.h"
#include "simd.h"

namespace mmk {
namespace {

constexpr int kStateWords = 624, kMiddleWord = 397;

// The start of what torch.get_rng_state() returns.
struct SavedGenerator {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words not yet used
  uint64_t next, words[kStateWords];
};

class Twister {
 public:
  explicit Twister(const SavedGenerator& saved) : next_(kStateWords + 1 - std::clamp(saved.left, 1, kStateWords)) {
    std::copy_n(saved.words, kStateWords, words_);
  }

  void save(SavedGenerator& saved) const {
    saved.next = next_, saved.left = kStateWords + 1 - next_;
    std::copy_n(words_, kStateWords, saved.words);
  }

  void draw(uint32_t* target, int count) {
    for (int taken; count > 0; count -= taken, target += taken, next_ += taken) {
      if (next_ == kStateWords) twist();
      taken = std::min(count, kStateWords - next_);
      std::transform(words_ + next_, words_ + next_ + taken, target, [](uint32_t y) {
        y ^= y >> 11;
        y ^= y << 7 & 0x9d2c5680;
        y ^= y << 15 & 0xefc60000;
        return y ^ y >> 18;
      });
    }
  }

 private:
  void twist() {
    const auto renew = [this](int i, int following, int middle) MMK_LAMBDA_INLINE {
      const uint32_t y = (words_[i] & 0x80000000) | (words_[following] & 0x7fffffff);
      words_[i] = words_[middle] ^ y >> 1 ^ (-(y & 1) & 0x9908b0df);
    };
    constexpr int kWrap = kStateWords - kMiddleWord;
    for (int i = 0; i < kWrap; ++i) renew(i, i + 1, i + kMiddleWord);
    for (int i = kWrap; i < kStateWords - 1; ++i) renew(i, i + 1, i - kWrap);
    renew(kStateWords - 1, 0, kMiddleWord - 1);
    next_ = 0;
  }

  uint32_t words_[kStateWords];
  int next_;
};

}  // namespace

// kept [count] = 1 with this chance, or else 0, and the generator's state moves on. As in torch, two words make the 53
// bits of a double, which is compared with the chance.
void draw_kept(Out state, double chance, Out kept) {
  SavedGenerator saved;
  if (state.size[0] < int64_t{sizeof saved}) throw std::invalid_argument("this is not the state of torch's generator");
  std::memcpy(&saved, state.data, sizeof saved);
  Twister twister(saved);
  const uint64_t limit = std::ceil(std::ldexp(chance, 53));
  const uint32_t high_limit = limit >> 32, low_limit = limit;
  with_dtype(kept.dtype, [&](auto element) {
    constexpr int kBatch = 512;
    uint32_t words[2 * kBatch];
    float ones[kBatch];
    for (int64_t first = 0; first < kept.size[0]; first += kBatch) {
      const int count = std::min<int64_t>(kBatch, kept.size[0] - first);
      twister.draw(words, 2 * count);
      for (int i = 0; i < count; ++i) {
        ones[i] = (words[2 * i] & 0x1fffff) < high_limit + (words[2 * i + 1] < low_limit) ? 1.f : 0.f;
      }
      convert_row(ones, kept.at<decltype(element)>(first), count);
    }
  });
  twister.save(saved);
  std::memcpy(state.data, &saved, sizeof saved);
}

}  // namespace mmk
