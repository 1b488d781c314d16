// The embedding lookup and its gradient. Each thread processes one vector of one row.
#pragma once

#include "partial_sums.cuh"

namespace conmt {
namespace {

template <class T>
__global__ void __launch_bounds__(kLayerThreads) embedding_kernel(const Embedding args) {
  const unsigned vector_count = ceil_div(args.hidden_size, kVecSize);
  const unsigned thread = blockIdx.x * kLayerThreads + threadIdx.x;
  const int64_t row = thread / vector_count;
  const ColumnSlice columns = {int(thread % vector_count * kVecSize), int(args.hidden_size)};
  if (row >= args.row_count) return;
  const int64_t id = args.ids[row];
  CONMT_DEVICE_CHECK(id < args.vocab_size, "a token is outside the vocabulary");
  Vector8 values =
      id < 0 ? Vector8{} : columns.load<T>(args.table, id * args.hidden_size) * args.scale;
  if (args.positions) {
    values =
        values + columns.load<float>(args.position_table, args.positions[row] * args.hidden_size);
  }
  columns.store<T>(args.out, row * args.hidden_size, values);
}

constexpr int kSegmentRows = kLayerThreads / 32;  // rows that a warp loads together

// Sums the rows of `id` among the kSegmentRows sorted indices from `first` on.
template <class T>
CONMT_DEVICE Vector8 sum_segment(const EmbeddingBackward& args, ColumnSlice columns, int64_t first,
                                 int id) {
  int64_t rows[kSegmentRows];
#pragma unroll
  for (int i = 0; i < kSegmentRows; ++i) {
    const int64_t index = get_min(first + i, args.row_count - 1);
    const int64_t row = args.order[index];
    rows[i] = index == first + i && args.sorted_ids[index] == id ? row : -1;
  }
  Packet<T, kVecSize> grads[kSegmentRows] = {};
#pragma unroll
  for (int i = 0; i < kSegmentRows; ++i) {
    if (rows[i] >= 0) grads[i] = columns.read<T>(args.out_grad, rows[i] * columns.hidden_size);
  }
  Vector8 sum = {};
#pragma unroll
  for (int i = 0; i < kSegmentRows; ++i) sum = sum + widen_packet(grads[i]);
  return sum;
}

// A block processes 256 columns of the ids that start at its sorted indices, one index per warp.
// Only the last of those ids can span more than one segment, so all warps reduce it together.
template <class T>
__global__ void __launch_bounds__(kLayerThreads)
    embedding_backward_kernel(const EmbeddingBackward args) {
  const int tile_count = ceil_div(args.hidden_size, 32 * kVecSize), warp = threadIdx.x / 32;
  const ColumnSlice columns = {int(blockIdx.x % tile_count * 32 + threadIdx.x % 32) * kVecSize,
                               int(args.hidden_size)};
  const auto get_id = [&](int64_t index) {
    return 0 <= index && index < args.row_count ? args.sorted_ids[index] : -1;
  };
  const auto add_to_table = [&](int64_t id, Vector8 sum) {
    const Vector8 previous = columns.load<float>(args.table_grad, id * args.hidden_size);
    columns.store<float>(args.table_grad, id * args.hidden_size, previous + sum * args.scale);
  };
  const int64_t first = blockIdx.x / tile_count * kSegmentRows, end = first + kSegmentRows;
  const int id = get_id(first + warp), last_id = get_id(end - 1);
  const bool is_shared = last_id >= 0 && last_id == get_id(end) && last_id != get_id(first - 1);
  if (id >= 0 && id != get_id(first + warp - 1) && !(is_shared && id == last_id)) {
    add_to_table(id, sum_segment<T>(args, columns, first + warp, id));
  }
  if (!is_shared) return;

  Vector8 sum = {};
  for (int64_t index = first + warp * kSegmentRows; index == first || get_id(index) == last_id;
       index += kSegmentRows * kSegmentRows) {
    sum = sum + sum_segment<T>(args, columns, index, last_id);
  }
  sum = sum_over_groups(sum, 32);
  if (warp == 0) add_to_table(last_id, sum);
}

void launch_embedding(const Embedding& args, Stream stream) {
  dispatch_dtype(args.dtype, [&](auto element) {
    const int64_t block_count =
        ceil_div(args.row_count * ceil_div(args.hidden_size, kVecSize), kLayerThreads);
    launch(embedding_kernel<decltype(element)>, {block_count, kLayerThreads}, stream, args);
  });
}

void launch_embedding_backward(const EmbeddingBackward& args, Stream stream) {
  dispatch_dtype(args.dtype, [&](auto element) {
    const int64_t block_count =
        ceil_div(args.row_count, kSegmentRows) * ceil_div(args.hidden_size, 32 * kVecSize);
    launch(embedding_backward_kernel<decltype(element)>, {block_count, kLayerThreads}, stream,
           args);
  });
}

}  // namespace
}  // namespace conmt
