// fp32 matrices in scratch memory, too small to amortize a BLAS call.
#pragma once

#include "simd.h"

namespace conmt {
namespace {

// Rows and stride are padded to whole vectors. The padding never affects a result.
struct Tile {
  float* data;
  int64_t row_count, column_count, stride;

  static int64_t get_size(int64_t row_count, int64_t column_count) {
    return round_up(row_count, kLanes) * round_up(column_count, kLanes);
  }

  // Allocates from `scratch`, which it advances.
  Tile(float*& scratch, int64_t row_count, int64_t column_count)
      : data(scratch),
        row_count(row_count),
        column_count(column_count),
        stride(round_up(column_count, kLanes)) {
    scratch += get_size(row_count, column_count);
  }

  CONMT_INLINE float* get_row(int64_t index) const { return data + index * stride; }

  template <class T>
  CONMT_INLINE void fill(const T* from, int64_t from_stride) const {
    for (int64_t index = 0; index < row_count; ++index) {
      for_each_vector(0, column_count, [&, *this](int64_t offset, int64_t count) INLINE_LAMBDA {
        store(get_row(index) + offset, load(from + index * from_stride + offset, count));
      });
    }
  }

  template <class T>
  void fill_transposed(const T* from, int64_t from_stride) const {
    for (int64_t column = 0; column < column_count; column += kLanes) {
      for_each_vector(0, row_count, [&, *this](int64_t first_row, int64_t count) INLINE_LAMBDA {
        Floats block[kLanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) {
          const int64_t source_row = get_min(column + lane, column_count - 1);
          block[lane] = load(from + source_row * from_stride + first_row, count);
        }
        transpose(block);
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane)
          store(get_row(first_row + lane) + column, block[lane]);
      });
    }
  }
};

template <int kVectors, bool kTransposed, class T>
CONMT_INLINE void multiply_block(const Tile left, const Tile right, int64_t row, int64_t column,
                                 T* out, int64_t out_stride, int64_t out_column_count) {
  Floats sums[4][kVectors] = {};
  for (int64_t inner = 0; inner < right.row_count; ++inner) {
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      const float factor =
          kTransposed ? left.get_row(inner)[row + r] : left.get_row(row + r)[inner];
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] += factor * load(right.get_row(inner) + column + v * kLanes);
      }
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) {
    if (row + r >= (kTransposed ? left.column_count : left.row_count)) break;
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      const int64_t offset = column + v * kLanes;
      store(out + (row + r) * out_stride + offset, sums[r][v], out_column_count - offset);
    }
  }
}

// The first `out_column_count` columns of left * right, or of transpose(left) * right.
template <bool kTransposed, class T>
void multiply_tiles(const Tile left, const Tile right, T* out, int64_t out_stride,
                    int64_t out_column_count) {
  for (int64_t row = 0; row < (kTransposed ? left.column_count : left.row_count); row += 4) {
    int64_t column = 0;
    for (; column + kLanes < out_column_count; column += 2 * kLanes) {
      multiply_block<2, kTransposed>(left, right, row, column, out, out_stride, out_column_count);
    }
    if (column < out_column_count) {
      multiply_block<1, kTransposed>(left, right, row, column, out, out_stride, out_column_count);
    }
  }
}

}  // namespace
}  // namespace conmt
