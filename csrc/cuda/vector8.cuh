// The layer kernels' unit of work per thread: a vector of eight columns.
#pragma once

#include "../common/layers.h"
#include "block.cuh"

namespace conmt {
namespace {

constexpr int kVecSize = 8;
using Vector8 = Values<kVecSize>;

// One vector's columns, in rows of whole, aligned vectors. Past `hidden_size`, or from a null
// matrix, it reads zeros. That needs no branch, so a thread's loads are in flight together.
struct ColumnSlice {
  int column, hidden_size;

  CONMT_DEVICE bool is_in_bounds() const { return column < hidden_size; }

  template <class T>
  CONMT_DEVICE Packet<T, kVecSize> read(const void* matrix, int64_t row_offset = 0) const {
    if (!(matrix && is_in_bounds())) return {};
    return load_packet<kVecSize>(static_cast<const T*>(matrix) + row_offset + column);
  }

  template <class T>
  CONMT_DEVICE Vector8 load(const void* matrix, int64_t row_offset = 0) const {
    return widen_packet(read<T>(matrix, row_offset));
  }

  template <class T>
  CONMT_DEVICE void store(void* matrix, int64_t row_offset, Vector8 values) const {
    if (is_in_bounds()) store_values(static_cast<T*>(matrix) + row_offset + column, values);
  }
};

// `index` is that of the vector's first element.
CONMT_DEVICE Vector8 apply_dropout(const Dropout& dropout, Vector8 values, int64_t index) {
  if (dropout.threshold == 0) return values;
#pragma unroll
  for (uint32_t i = 0; i < kVecSize; ++i) {
    values.data[i] = dropout.is_kept(index, i) ? values.data[i] * dropout.dropout_scale : 0;
  }
  return values;
}

}  // namespace
}  // namespace conmt
