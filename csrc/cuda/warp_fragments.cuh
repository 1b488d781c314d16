// Matrices of 16 rows in the registers of one warp, and their matmuls on the tensor cores of sm_80
// and up. They need no shared memory and no barrier.
//
// Lane 4 * group + member holds parts of rows `group` and `group + 8`. The mma instruction would
// give it scattered pairs of columns. A sum over columns can take them in any order, so each lane
// holds whole 16-byte vectors instead, which it loads from global memory and stores directly.
#pragma once

#include "attention_masks.cuh"

namespace conmt {
namespace {

constexpr int kFragmentRows = 16;

// The index within a fragment of this lane's row, for `half` 0 or 1.
CONMT_DEVICE int get_lane_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
CONMT_DEVICE int get_lane_column(int vector) { return (4 * vector + threadIdx.x % 4) * kVecSize; }

// A 16 x 16 product in fp32. A lane holds four columns of each of its two rows.
struct ScoreFragment {
  float data[2][4];  // [8 columns][the four results of one mma]

  static CONMT_DEVICE int get_column(int index) {
    return index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2;
  }

  // The element in row get_lane_row(half) and column get_column(index).
  CONMT_DEVICE float& get(int half, int index) { return data[index / 2][2 * half + index % 2]; }
};

// 16 rows of one attention head.
template <class T, int kHeadDim>
struct HeadFragment {
  static constexpr int kVecCount = kHeadDim / (4 * kVecSize);
  Packet<T, kVecSize> packets[2][kVecCount];

  // Loads the first 16 of `rows`, and zeros past their end. `head` points into row 0.
  CONMT_DEVICE HeadFragment(const T* head, int64_t stride, Range rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.begin + get_lane_row(half);
#pragma unroll
      for (int vector = 0; vector < kVecCount; ++vector) {
        const ColumnSlice columns = {get_lane_column(vector), row < rows.end ? kHeadDim : 0};
        packets[half][vector] = columns.read<T>(head, row * stride);
      }
    }
  }

  // this @ other.T
  CONMT_DEVICE ScoreFragment multiply_transposed(const HeadFragment& other) const {
    ScoreFragment scores = {};
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint32_t *upper = packets[0][vector].words + word,
                       *lower = packets[1][vector].words + word;
        const uint32_t left[4] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t* right = other.packets[half][vector].words + word;
          multiply_add_16x8x16(scores.data[half], left, {right[0], right[1]}, T{});
        }
      }
    }
    return scores;
  }

  // The dot product of row get_lane_row(half) of both fragments.
  CONMT_DEVICE float compute_row_dot(const HeadFragment& other, int half) const {
    float sum = 0;
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      sum += sum_elements(widen_packet(packets[half][vector]) *
                          widen_packet(other.packets[half][vector]));
    }
    return sum_over_row(sum);
  }
};

// fp32 sums with the shape and the column order of a HeadFragment.
template <class T, int kHeadDim>
struct HeadAccumulator {
  static constexpr int kVecCount = HeadFragment<T, kHeadDim>::kVecCount;
  float sums[kVecCount][4][4] = {};  // [vector][pair of columns][the four results of one mma]

  // Adds weights @ rows. The weights are rounded to T.
  CONMT_DEVICE void add_product(const ScoreFragment& weights,
                                const HeadFragment<T, kHeadDim>& rows) {
    uint32_t left[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float* pair = weights.data[index / 2] + index % 2 * 2;
      left[index] = narrow_pair(pair[0], pair[1], T{});
    }
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint32_t upper = transpose_8x8(rows.packets[0][vector].words[word]);
        const uint32_t lower = transpose_8x8(rows.packets[1][vector].words[word]);
        multiply_add_16x8x16(sums[vector][word], left, {upper, lower}, T{});
      }
    }
  }

  CONMT_DEVICE void scale_row(int half, float factor) {
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) sums[vector][i / 2][2 * half + i % 2] *= factor;
    }
  }

  // Stores row get_lane_row(half) of `rows` times `factor`, unless it is past their end.
  CONMT_DEVICE void store_row(int half, float factor, T* head, int64_t stride, Range rows) const {
    const int row = rows.begin + get_lane_row(half);
    if (row >= rows.end) return;
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      Vector8 values;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values.data[i] = sums[vector][i / 2][2 * half + i % 2];
      store_values(head + row * stride + get_lane_column(vector), values * factor);
    }
  }
};

}  // namespace
}  // namespace conmt
