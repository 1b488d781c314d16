// Attention's gradients, on the tiles of attention.cuh. The first blocks each process a query tile
// and the others a key tile. Both recompute the attention weights, so no atomics are needed.
#pragma once

#include "attention.cuh"

namespace conmt {
namespace {

// Adds each diagonal of the score gradients to `bias_grad`, with one thread per distance.
CONMT_DEVICE void accumulate_bias_grad(const Attention& args, const Tile<float, kTile>& grads,
                                       int corner_distance, float* bias_grad) {
  for (int index = threadIdx.x; index < args.get_distance_count(); index += kTileThreads) {
    const int diagonal = index - args.max_distance - corner_distance;
    // The first and last entries accumulate all distances beyond max_distance.
    const int first = index == 0 || diagonal <= -kTile ? 1 - kTile : diagonal;
    const int last = index == 2 * args.max_distance || diagonal >= kTile ? kTile - 1 : diagonal;
    float sum = 0;
    for (int offset = first; offset <= last; ++offset) {
      for (int row = 0; row < kTile; ++row) {
        if (0 <= row + offset && row + offset < kTile) sum += grads.data[row][row + offset];
      }
    }
    if (first <= last) bias_grad[index] += sum * args.scale;
  }
}

template <class T, int kChunkDim>
__global__ void __launch_bounds__(kTileThreads, 3)
    attention_backward_kernel(const AttentionBackward backward_args) {
  __shared__ Tile<T, kChunkDim> queries, out_grads, keys, values;
  __shared__ Tile<T, kTile> weights, score_grads;
  __shared__ union {
    struct {
      Tile<float, kTile> products, weight_grads;
    } tile_pair;
    Tile<float, kChunkDim> grads;
  } results;

  const Attention& args = backward_args.forward;
  const BlockCoordinates<kChunkDim> block(args);
  constexpr int kVecCount = BlockCoordinates<kChunkDim>::kVecCount;
  const int query_tile_count = ceil_div(args.query_count, kTile);
  const bool is_query_block = block.tile < query_tile_count;
  const Range block_rows =
      is_query_block ? Range{block.tile * kTile, int(args.query_count)}
                     : Range{(block.tile - query_tile_count) * kTile, int(args.key_count)};
  const Range paired_rows = is_query_block ? get_key_range(args, block_rows.begin, kTile)
                                           : get_query_range(args, block_rows.begin, kTile);
  const int64_t hidden_size = args.get_hidden_size();
  const T* query_matrix = static_cast<const T*>(args.queries);
  const T* key_matrix = static_cast<const T*>(args.key_value) + args.get_key_column();
  const T* value_matrix = key_matrix + hidden_size;
  const T* out_matrix = static_cast<const T*>(args.out);
  const T* out_grad_matrix = static_cast<const T*>(backward_args.out_grad);

  TileAccumulator<T, kChunkDim> block_grad, value_grad;
  float mean_weight_grad = 0;  // weighted by attention, which equals out_grad . out
  for (Range remaining = paired_rows; remaining.begin < remaining.end; remaining.begin += kTile) {
    const Range query_rows = is_query_block ? block_rows : remaining;
    const Range key_rows = is_query_block ? remaining : block_rows;
    const bool loads_all = block.chunk_count > 1 || remaining.begin == paired_rows.begin;
    const bool loads_queries = loads_all || !is_query_block;
    const bool loads_keys = loads_all || is_query_block;
    const int query = query_rows.begin + get_tile_row();
    const bool has_query = query < query_rows.end;
    const Range visible = has_query ? get_key_range(args, query, 1) : Range{0, 0};
    const float logsumexp = has_query ? args.logsumexp[query * args.head_count + block.head] : 0;

    TileAccumulator<T, kTile> products, weight_grads;
    float dot = 0;
    for (int iteration = 0; iteration < block.chunk_count; ++iteration) {
      const int chunk = block.get_chunk(iteration);
      const Range keys_to_load = loads_keys ? key_rows : Range{};
      const Range queries_to_load = loads_queries ? query_rows : Range{};
      const auto key_fragment = block.fetch(key_matrix, args.key_value_stride, keys_to_load, chunk);
      const auto value_fragment =
          block.fetch(value_matrix, args.key_value_stride, keys_to_load, chunk);
      const auto query_fragment =
          block.fetch(query_matrix, args.query_stride, queries_to_load, chunk);
      const auto grad_fragment = block.fetch(out_grad_matrix, hidden_size, queries_to_load, chunk);
      const auto out_fragment = block.fetch(out_matrix, hidden_size, queries_to_load, chunk);
      __syncthreads();
      if (loads_keys) {
        key_fragment.store_to_tile(keys);
        value_fragment.store_to_tile(values);
      }
      if (loads_queries) {
        query_fragment.store_to_tile(queries);
        grad_fragment.store_to_tile(out_grads);
        dot += grad_fragment.compute_dot(out_fragment);
      }
      __syncthreads();
      products.add_right_transposed(queries, keys);
      weight_grads.add_right_transposed(out_grads, values);
    }
    if (loads_queries) mean_weight_grad = sum_over_row(dot);
    products.store(results.tile_pair.products);
    weight_grads.store(results.tile_pair.weight_grads);
    __syncthreads();

    const Vector8 scores = load_thread_scores(args, results.tile_pair.products, block.head, query,
                                              visible, key_rows.begin);
    const Vector8 thread_weights = compute_exponentials(scores, logsumexp);
    const Vector8 grads =
        thread_weights * (load_thread_vector(results.tile_pair.weight_grads) - mean_weight_grad);
    const bool computes_bias_grad =
        backward_args.position_bias_grads && is_query_block && block.chunk == 0;
    store_thread_vector(score_grads, grads);
    if (!is_query_block) store_thread_vector(weights, thread_weights);
    if (computes_bias_grad) store_thread_vector(results.tile_pair.products, grads);
    __syncthreads();

    if (is_query_block) {
      block_grad.add_product(score_grads, keys);
    } else {
      block_grad.add_left_transposed(score_grads, queries);
      value_grad.add_left_transposed(weights, out_grads);
    }
    if (computes_bias_grad) {
      float* bias_grad = backward_args.position_bias_grads +
                         (block.tile * args.head_count + block.head) * args.get_distance_count();
      accumulate_bias_grad(args, results.tile_pair.products, key_rows.begin - query_rows.begin,
                           bias_grad);
    }
  }

  const auto write_grad = [&](const TileAccumulator<T, kChunkDim>& accumulator, float factor,
                              T* matrix, int64_t stride) {
    __syncthreads();
    accumulator.store(results.grads);
    __syncthreads();
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      const ColumnSlice columns = block.get_columns(block.chunk, vector, block_rows);
      const Vector8 grad = load_thread_vector(results.grads, vector) * factor;
      columns.store<T>(matrix, block.get_head_offset(block_rows.begin, stride), grad);
    }
  };
  if (is_query_block) {
    write_grad(block_grad, args.scale, static_cast<T*>(backward_args.query_grad),
               args.query_stride);
  } else {
    T* key_grad = static_cast<T*>(backward_args.key_value_grad) + args.get_key_column();
    write_grad(block_grad, args.scale, key_grad, args.key_value_stride);
    write_grad(value_grad, 1, key_grad + hidden_size, args.key_value_stride);
  }
}

void launch_attention_backward(const AttentionBackward& backward_args, Stream stream) {
  if (try_warp_attention_backward(backward_args, stream)) return;
  const Attention& args = backward_args.forward;
  const int64_t tile_count = ceil_div(args.query_count, kTile) + ceil_div(args.key_count, kTile);
  dispatch_chunk_dim(args, [&](auto element, auto chunk_dim, int64_t blocks_per_tile) {
    launch(attention_backward_kernel<decltype(element), decltype(chunk_dim)::value>,
           {blocks_per_tile * tile_count, kTileThreads}, stream, backward_args);
  });
}

}  // namespace
}  // namespace conmt
