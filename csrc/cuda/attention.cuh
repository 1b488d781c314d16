// Attention over tiles of 32 packed rows. A tile may hold several sentences or part of one, and
// each row has its own range of keys, so the grid depends only on the row count.
//
// A block computes up to kChunkDim columns of one head. A larger head is split into chunks, whose
// blocks each compute the full scores.
#pragma once

#include "tiles.cuh"
#include "warp_attention.cuh"

namespace conmt {
namespace {

// The tile, head and chunk that a block processes.
template <int kChunkDim>
struct BlockCoordinates {
  static constexpr int kVecCount = kVectorsPerThread<kChunkDim>;
  int head_dim, chunk_count, chunk, head, tile;

  CONMT_DEVICE explicit BlockCoordinates(const Attention& args)
      : head_dim(args.head_dim),
        chunk_count((head_dim + kChunkDim - 1) / kChunkDim),
        chunk(blockIdx.x % chunk_count),
        head(blockIdx.x / chunk_count % int(args.head_count)),
        tile(blockIdx.x / chunk_count / int(args.head_count)) {}

  // The scores sum over all chunks. This block's chunk comes last, so it stays in shared memory.
  CONMT_DEVICE int get_chunk(int iteration) const { return (chunk + 1 + iteration) % chunk_count; }

  // The offset of the head in this thread's row of the tile that starts at `first_row`.
  CONMT_DEVICE int64_t get_head_offset(int first_row, int64_t stride) const {
    return (first_row + get_tile_row()) * stride + head * head_dim;
  }

  // This thread's columns of the head; empty if its row is outside `rows`.
  CONMT_DEVICE ColumnSlice get_columns(int chunk_index, int vector, Range rows) const {
    const bool has_row = rows.begin + get_tile_row() < rows.end;
    return {chunk_index * kChunkDim + get_tile_column(vector), has_row ? head_dim : 0};
  }

  // Loads this thread's fragment of the first 32 of `rows`, with zeros past their end.
  template <class T>
  CONMT_DEVICE RegisterFragment<T, kChunkDim> fetch(const T* matrix, int64_t stride, Range rows,
                                                    int chunk_index) const {
    RegisterFragment<T, kChunkDim> fragment;
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      const ColumnSlice columns = get_columns(chunk_index, vector, rows);
      fragment.vectors[vector] = columns.read<T>(matrix, get_head_offset(rows.begin, stride));
    }
    return fragment;
  }
};

// This thread's scores multiplied by log2(e), or kMaskedScore.
CONMT_DEVICE Vector8 load_thread_scores(const Attention& args, const Tile<float, kTile>& products,
                                        int head, int query, Range visible, int first_key) {
  Vector8 scores = load_thread_vector(products);
  const int key = first_key + get_tile_column();
  if (args.relative_position_bias) {
    const float* bias = args.relative_position_bias + head * args.get_distance_count();
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) scores.data[i] += bias[args.get_bias_index(key + i - query)];
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    scores.data[i] =
        visible.contains(key + i) ? scores.data[i] * (args.scale * kLog2e) : kMaskedScore;
  }
  return scores;
}

CONMT_DEVICE Vector8 compute_exponentials(Vector8 scores, float shift) {
#pragma unroll
  for (float& score : scores.data) score = score == kMaskedScore ? 0 : fast_exp2(score - shift);
  return scores;
}

template <class T, int kChunkDim>
__global__ void __launch_bounds__(kTileThreads) attention_kernel(const Attention args) {
  __shared__ Tile<T, kChunkDim> queries, keys, values;
  __shared__ Tile<T, kTile> weights;
  __shared__ union {
    Tile<float, kTile> products;
    Tile<float, kChunkDim> weighted_values;
  } results;

  const BlockCoordinates<kChunkDim> block(args);
  constexpr int kVecCount = BlockCoordinates<kChunkDim>::kVecCount;
  const Range block_rows = {block.tile * kTile, int(args.query_count)};
  const int query = block_rows.begin + get_tile_row();
  const Range visible = get_key_range(args, query, 1);
  const Range all_keys = get_key_range(args, block_rows.begin, kTile);
  const T* query_matrix = static_cast<const T*>(args.queries);
  const T* key_matrix = static_cast<const T*>(args.key_value) + args.get_key_column();
  const T* value_matrix = key_matrix + args.get_hidden_size();

  // Online softmax: the sums are rescaled whenever `running_max` increases.
  float running_max = kMaskedScore, sum = 0;
  Vector8 out[kVecCount] = {};
  for (Range remaining = all_keys; remaining.begin < remaining.end; remaining.begin += kTile) {
    TileAccumulator<T, kTile> products;
    for (int iteration = 0; iteration < block.chunk_count; ++iteration) {
      const int chunk = block.get_chunk(iteration);
      const bool loads_queries = block.chunk_count > 1 || remaining.begin == all_keys.begin;
      const Range query_rows = loads_queries ? block_rows : Range{};
      const Range value_rows = chunk == block.chunk ? remaining : Range{};
      const auto query_fragment = block.fetch(query_matrix, args.query_stride, query_rows, chunk);
      const auto key_fragment = block.fetch(key_matrix, args.key_value_stride, remaining, chunk);
      const auto value_fragment =
          block.fetch(value_matrix, args.key_value_stride, value_rows, chunk);
      __syncthreads();
      if (loads_queries) query_fragment.store_to_tile(queries);
      key_fragment.store_to_tile(keys);
      value_fragment.store_to_tile(values);
      __syncthreads();
      products.add_right_transposed(queries, keys);
    }
    products.store(results.products);
    __syncthreads();

    const Vector8 scores =
        load_thread_scores(args, results.products, block.head, query, visible, remaining.begin);
    float new_max = running_max;
#pragma unroll
    for (const float score : scores.data) new_max = fmaxf(new_max, score);
    new_max = reduce_row_max(new_max);
    const Vector8 terms = compute_exponentials(scores, new_max);
    const float rescale = fast_exp2(running_max - new_max);
    sum = sum * rescale + sum_elements(terms);
    running_max = new_max;
    store_thread_vector(weights, terms);
    __syncthreads();

    TileAccumulator<T, kChunkDim> weighted_values;
    weighted_values.add_product(weights, values);
    weighted_values.store(results.weighted_values);
    __syncthreads();
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      out[vector] = out[vector] * rescale + load_thread_vector(results.weighted_values, vector);
    }
  }

  sum = sum_over_row(sum);
  if (sum == 0) sum = 1;  // a padding row
#pragma unroll
  for (int vector = 0; vector < kVecCount; ++vector) {
    const ColumnSlice columns = block.get_columns(block.chunk, vector, block_rows);
    columns.store<T>(args.out, block.get_head_offset(block_rows.begin, args.get_hidden_size()),
                     out[vector] * (1 / sum));
  }
  if (query < args.query_count && block.chunk == 0 && get_tile_column() == 0) {
    args.logsumexp[query * args.head_count + block.head] = running_max + log2f(sum);
  }
}

// Calls body(element, kChunkDim, blocks_per_tile). 64 columns of fp32 would exceed shared memory.
template <class Body>
void dispatch_chunk_dim(const Attention& args, Body body) {
  dispatch_dtype(args.dtype, [&](auto element) {
    if constexpr (sizeof element == 2) {
      if (args.head_dim > 32) {
        return body(element, Constant<64>{}, args.head_count * ceil_div(args.head_dim, 64));
      }
    }
    return body(element, Constant<32>{}, args.head_count * ceil_div(args.head_dim, 32));
  });
}

void launch_attention(const Attention& args, Stream stream) {
  if (try_warp_attention(args, stream)) return;
  dispatch_chunk_dim(args, [&](auto element, auto chunk_dim, int64_t blocks_per_tile) {
    const Grid grid = {blocks_per_tile * ceil_div(args.query_count, kTile), kTileThreads};
    launch(attention_kernel<decltype(element), decltype(chunk_dim)::value>, grid, stream, args);
  });
}

}  // namespace
}  // namespace conmt
