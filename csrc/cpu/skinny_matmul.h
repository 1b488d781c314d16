// A matmul with few rows, as when decoding one sentence. Packing the weights would cost more than
// the matmul, so each output is a dot product with one row of the weight.
#pragma once

#include "panels.h"

namespace conmt {
namespace {

constexpr int kMaxSkinnyRows = 6;

bool is_skinny_matmul(const Matmul& args) {
  return args.row_count <= kMaxSkinnyRows && args.left.inner_stride == 1 &&
         args.right.inner_stride == 1 && args.out_dtype == args.dtype && !args.accumulate &&
         !args.gate && !args.bias_grad && args.dropout.threshold == 0;
}

// Lane i of the result is the sum of the lanes of vectors[i], which it overwrites.
CONMT_INLINE Floats reduce_each_sum(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      const Floats a = vectors[i], b = vectors[i + half];
      vectors[i] = interleave<0>(a, b) + interleave<kLanes / 2>(a, b);
    }
  }
  return vectors[0];
}

template <class T, int kRows = kMaxSkinnyRows>
void multiply_skinny(const Matmul args, int64_t first_column, int64_t end_column) {
  if constexpr (kRows > 1) {
    if (args.row_count < kRows)
      return multiply_skinny<T, kRows - 1>(args, first_column, end_column);
  }
  constexpr int kGroup = kLanes == 16 ? 4 : 2, kStep = kLanes * kElementsPerWord<T>;
  const T *left = static_cast<const T*>(args.left.data),
          *right = static_cast<const T*>(args.right.data);
  for (int64_t column = first_column; column < end_column; column += kLanes) {
    Floats dots[kRows][kLanes];
    const int64_t prefetch_offset =
        (column + 2 * kLanes <= end_column) * kLanes * args.right.outer_stride;
    for (int group = 0; group < kLanes; group += kGroup) {
      Floats sums[kRows][kGroup] = {};
      const auto add = [&](int64_t offset, int64_t count) INLINE_LAMBDA {
#pragma GCC unroll 4
        for (int g = 0; g < kGroup; ++g) {
          const T* line =
              right + get_min(column + group + g, end_column - 1) * args.right.outer_stride;
          __builtin_prefetch(line + offset + prefetch_offset, 0, 2);
          const Words weights = Words(load_words_inner(line + offset, count));
#pragma GCC unroll 6
          for (int r = 0; r < kRows; ++r) {
            const Words inputs =
                Words(load_words_inner(left + r * args.left.outer_stride + offset, count));
            sums[r][g] = multiply_add<T>(sums[r][g], inputs, weights);
          }
        }
      };
      int64_t offset = 0;
      for (; offset + kStep <= args.inner_size; offset += kStep) add(offset, kStep);
      if (offset < args.inner_size) add(offset, args.inner_size - offset);
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kGroup; ++i)
        dots[i / kGroup][group + i % kGroup] = sums[i / kGroup][i % kGroup];
    }
    const int64_t count = end_column - column;
    const Floats bias =
        args.bias ? load(static_cast<const T*>(args.bias) + column, count) : Floats{};
    for (int r = 0; r < kRows; ++r) {
      const Floats sum = reduce_each_sum(dots[r]) + bias;
      store(static_cast<T*>(args.out) + r * args.column_count + column,
            args.relu ? get_max(Floats{}, sum) : sum, count);
    }
  }
}

}  // namespace
}  // namespace conmt
