// Matmul operands, packed in the order in which the inner loop reads them. The unit is a 32-bit
// word: two bf16 values along the inner dimension where the processor multiplies those, else one
// fp32.
#pragma once

#include "../common/matmul.h"
#include "simd.h"

namespace conmt {
namespace {

template <class T>
constexpr int kElementsPerWord = 1;
#ifdef __AVX512BF16__
template <>
constexpr int kElementsPerWord<BFloat16> = 2;
#endif

template <class T>
CONMT_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
#ifdef __AVX512BF16__
  if (kElementsPerWord<T> == 2) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return sum + Floats(a) * Floats(b);
}

template <class T>
constexpr uint32_t kOnes = kElementsPerWord<T> == 2 ? 0x3f803f80 : 0x3f800000;

// The next kLanes words of one line, of which `remaining` elements are left.
template <class T>
CONMT_INLINE Floats load_words_inner(const T* from, int64_t remaining) {
  if (kElementsPerWord<T> == 1) return load(from, remaining);
  if (remaining >= 2 * kLanes) return read<Floats>(from);
  Floats words = {};
  memcpy(&words, from, remaining * sizeof(T));
  return words;
}

// One word of each of the next `count` lines. `next` is the inner dimension's next row, if any.
template <class T>
CONMT_INLINE Words load_words_outer(const T* from, const T* next, int64_t count) {
  const Words first = Words(load(from, count));
  if (kElementsPerWord<T> == 1) return first;
  return (first >> 16) | (next ? Words(load(next, count)) : Words{});
}

// Writes `line_count` lines of `inner_size` elements as panels [words, kWidth], one after the
// other. Lines past the last are uninitialized, and no stored result depends on them.
template <class T, int kWidth>
void pack_panels(Operand operand, int64_t first_line, int64_t line_count, int64_t first_inner,
                 int64_t inner_size, uint32_t* panels) {
  const int64_t word_count = ceil_div(inner_size, kElementsPerWord<T>);
  const T* origin = static_cast<const T*>(operand.data) + first_line * operand.outer_stride +
                    first_inner * operand.inner_stride;
  const auto get_address = [=](int64_t word, uint64_t line) INLINE_LAMBDA {
    return panels + (line / kWidth * word_count + word) * kWidth + line % kWidth;
  };
  if (operand.inner_stride != 1) {
    for (int64_t word = 0; word < word_count; ++word) {
      const T* row = origin + word * kElementsPerWord<T> * operand.inner_stride;
      const T* next = 2 * word + 1 < inner_size ? row + operand.inner_stride : nullptr;
      // The row stride is too large for the hardware prefetcher.
      const int64_t prefetch_offset =
          (word + 9 < word_count) * 8 * kElementsPerWord<T> * operand.inner_stride;
      for_each_vector(0, line_count, [&](int64_t line, int64_t count) INLINE_LAMBDA {
        __builtin_prefetch(row + line + prefetch_offset);
        if (kElementsPerWord<T> == 2 && next) __builtin_prefetch(next + line + prefetch_offset);
        write(get_address(word, line),
              load_words_outer(row + line, next ? next + line : nullptr, count));
      });
    }
    return;
  }
  for (int64_t line = 0; line < line_count; line += kLanes) {
    const auto move_block = [&](int64_t word, int64_t remaining, int64_t last_lane) INLINE_LAMBDA {
      Floats block[kLanes];
      const T* from = origin + line * operand.outer_stride + word * kElementsPerWord<T>;
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        block[lane] =
            load_words_inner(from + get_min(lane, last_lane) * operand.outer_stride, remaining);
      }
      transpose(block);
      uint32_t* to = get_address(word, line);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane * kElementsPerWord<T> < remaining) write(to + lane * kWidth, block[lane]);
      }
    };
    constexpr int64_t kBlockElements = kLanes * kElementsPerWord<T>;
    for (int64_t word = 0; word < word_count; word += kLanes) {
      const int64_t remaining = inner_size - word * kElementsPerWord<T>;
      if (remaining >= kBlockElements && line + kLanes <= line_count) {
        move_block(word, kBlockElements, kLanes - 1);
      } else {
        move_block(word, remaining, line_count - line - 1);
      }
    }
  }
}

}  // namespace
}  // namespace conmt
