// Dropout whose mask is a hash of a key and the element's index. The mask is never stored, and
// every backend draws the same one.
#pragma once

#include "types.h"

namespace conmt {

struct DropoutMask {
  const uint32_t* seed;  // two words, in memory so that a replayed graph reads new ones
  uint32_t salt;         // distinguishes the masks of one seed
  uint32_t threshold;    // rate * 2^31; 0 disables dropout, and `seed` is not read
  float dropout_scale;   // 1 / (1 - rate)
};

constexpr uint32_t kIndexFactor = 0x9e3779b1u;

struct Dropout {
  uint32_t low_key = 0, high_key = 0, threshold;
  float dropout_scale;

  CONMT_INLINE explicit Dropout(const DropoutMask& mask)
      : threshold(2 * mask.threshold), dropout_scale(mask.dropout_scale) {
    if (threshold == 0) return;
    low_key = mask.seed[0] ^ mask.salt;
    high_key = mask.seed[1] + mask.salt;
  }

  // Whether element `first + offset` is kept. `offset` is a uint32, or a vector of them.
  template <class Word>
  CONMT_INLINE auto is_kept(int64_t first, Word offset) const {
    Word hash = offset * kIndexFactor + (uint32_t(first) * kIndexFactor + low_key);
    hash = ((hash ^ (hash >> 16)) ^ high_key) * 0x85ebca6bu;
    hash = (hash ^ (hash >> 13)) * 0xc2b2ae35u;
    return hash >= threshold;
  }
};

}  // namespace conmt
