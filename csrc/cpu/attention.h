// Attention over packed sentences, one head of one sentence at a time, with no padding. The
// backward pass recomputes the attention weights, so the forward pass stores nothing.
#pragma once

#include "../common/layers.h"
#include "runtime.h"
#include "tiles.h"

namespace conmt {
namespace {

// Converts scores to attention weights in place. Masked keys get weight 0.
void apply_softmax(const Tile scores, float scale, bool causal) {
  for (int64_t query = 0; query < scores.row_count; ++query) {
    float* row = scores.get_row(query);
    const int64_t visible_count = causal ? query + 1 : scores.column_count;
    const auto load_score = [&](int64_t offset) INLINE_LAMBDA {
      return keep_first_lanes(load(row + offset),
                              visible_count > offset ? visible_count - offset : 0, -INFINITY);
    };
    Floats running_max = splat(-INFINITY), sum = {};
    for (int64_t offset = 0; offset < visible_count; offset += kLanes)
      running_max = get_max(load_score(offset), running_max);
    const float shift = reduce_max(running_max);
    for (int64_t offset = 0; offset < scores.column_count; offset += kLanes) {
      const Floats term = compute_exp2((load_score(offset) - shift) * (scale * kLog2e));
      store(row + offset, term);
      sum += term;
    }
    const float normalizer = 1 / reduce_sum(sum);
    for (int64_t offset = 0; offset < visible_count; offset += kLanes)
      store(row + offset, load(row + offset) * normalizer);
  }
}

// Converts the weight gradients to score gradients in place.
void apply_softmax_backward(const Tile weights, const Tile grads, float scale) {
  for (int64_t query = 0; query < weights.row_count; ++query) {
    float *weight = weights.get_row(query), *grad = grads.get_row(query);
    Floats dot = {};
    for (int64_t offset = 0; offset < weights.column_count; offset += kLanes)
      dot += load(weight + offset) * load(grad + offset);
    const float mean = reduce_sum(dot);
    for (int64_t offset = 0; offset < weights.column_count; offset += kLanes) {
      store(grad + offset, load(weight + offset) * (load(grad + offset) - mean) * scale);
    }
  }
}

// A head reads short segments of many rows, which the hardware prefetcher misses.
template <class T>
CONMT_INLINE void prefetch_rows(const void* matrix, int64_t first, int64_t row_count,
                                int64_t stride, int64_t head_dim) {
  for (int64_t row = 0; matrix && row < row_count; ++row) {
    for (int64_t offset = 0; offset < head_dim; offset += 64 / sizeof(T)) {
      __builtin_prefetch(static_cast<const T*>(matrix) + first + row * stride + offset, 0, 2);
    }
  }
}

// Without an `out_grad`, this is the forward pass.
template <class T>
void attend_sentence(const AttentionBackward& backward_args, int64_t sentence) {
  const Attention& args = backward_args.forward;
  const int32_t* query_cu_seqlens = args.query_varlen.cu_seqlens + sentence;
  const int32_t* key_cu_seqlens = args.key_varlen.cu_seqlens + sentence;
  const int64_t first_query = query_cu_seqlens[0], first_key = key_cu_seqlens[0];
  const int64_t query_count = query_cu_seqlens[1] - first_query,
                key_count = key_cu_seqlens[1] - first_key;
  const int64_t head_dim = args.head_dim, hidden_size = args.head_count * head_dim;
  const int64_t query_stride = args.query_stride, key_value_stride = args.key_value_stride;
  const float scale = args.scale;

  float* scratch = get_thread_scratch(2 * (Tile::get_size(query_count, head_dim) +
                                           Tile::get_size(key_count, head_dim) +
                                           Tile::get_size(query_count, key_count)));
  const Tile query(scratch, query_count, head_dim), out_grad(scratch, query_count, head_dim);
  // Keys or values.
  const Tile row_major(scratch, key_count, head_dim), column_major(scratch, head_dim, key_count);
  const Tile weights(scratch, query_count, key_count), grads(scratch, query_count, key_count);

  for (int64_t column = 0; column < hidden_size; column += head_dim) {
    const int64_t query_offset = first_query * query_stride + column,
                  out_offset = first_query * hidden_size + column;
    const int64_t key_offset = first_key * key_value_stride + args.get_key_column() + column;
    const T* key = static_cast<const T*>(args.key_value) + key_offset;
    const T* value = key + hidden_size;

    // Prefetch the same head of the next sentence.
    const int64_t next_query_count = query_cu_seqlens[2] - query_cu_seqlens[1];
    const int64_t next_key_count = key_cu_seqlens[2] - key_cu_seqlens[1];
    const auto prefetch_queries = [&](const void* matrix, int64_t offset,
                                      int64_t stride) INLINE_LAMBDA {
      prefetch_rows<T>(matrix, offset + query_count * stride, next_query_count, stride, head_dim);
    };
    const auto prefetch_keys = [&](const void* matrix, int64_t offset) INLINE_LAMBDA {
      prefetch_rows<T>(matrix, offset + key_count * key_value_stride, next_key_count,
                       key_value_stride, head_dim);
    };

    prefetch_queries(args.queries, query_offset, query_stride),
        prefetch_keys(args.key_value, key_offset);
    query.fill(static_cast<const T*>(args.queries) + query_offset, query_stride);
    column_major.fill_transposed(key, key_value_stride);
    multiply_tiles<false>(query, column_major, weights.data, weights.stride, weights.stride);
    prefetch_queries(backward_args.out_grad ? backward_args.out_grad : args.out, out_offset,
                     hidden_size),
        prefetch_keys(args.key_value, key_offset + hidden_size);
    const int64_t head = column / head_dim;
    for (int64_t row = 0; args.relative_position_bias && row < query_count; ++row) {
      const float* bias = args.relative_position_bias + head * args.get_distance_count();
      for (int64_t offset = 0; offset < key_count; ++offset)
        weights.get_row(row)[offset] += bias[args.get_bias_index(offset - row)];
    }
    apply_softmax(weights, scale, args.causal);
    if (!backward_args.out_grad) {
      row_major.fill(value, key_value_stride);
      multiply_tiles<false>(weights, row_major, static_cast<T*>(args.out) + out_offset, hidden_size,
                            head_dim);
      continue;
    }

    T* key_grad = static_cast<T*>(backward_args.key_value_grad) + key_offset;
    out_grad.fill(static_cast<const T*>(backward_args.out_grad) + out_offset, hidden_size);
    multiply_tiles<true>(weights, out_grad, key_grad + hidden_size, key_value_stride, head_dim);
    prefetch_queries(backward_args.query_grad, query_offset, query_stride),
        prefetch_keys(backward_args.key_value_grad, key_offset);
    column_major.fill_transposed(value, key_value_stride);
    multiply_tiles<false>(out_grad, column_major, grads.data, grads.stride, grads.stride);
    apply_softmax_backward(weights, grads, scale);
    for (int64_t row = 0; backward_args.position_bias_grads && row < query_count; ++row) {
      const int64_t tile = first_query / kAttentionTile;
      float* bias_grad = backward_args.position_bias_grads +
                         (tile * args.head_count + head) * args.get_distance_count();
      for (int64_t offset = 0; offset < key_count; ++offset)
        bias_grad[args.get_bias_index(offset - row)] += grads.get_row(row)[offset];
    }
    prefetch_keys(backward_args.key_value_grad, key_offset + hidden_size);
    multiply_tiles<true>(grads, query, key_grad, key_value_stride, head_dim);
    row_major.fill(key, key_value_stride);
    multiply_tiles<false>(grads, row_major,
                          static_cast<T*>(backward_args.query_grad) + query_offset, query_stride,
                          head_dim);
  }
}

template <class T>
void zero_padding_rows(void* matrix, const VarlenMetadata& varlen, int64_t row_count,
                       int64_t stride) {
  const int64_t token_count = varlen.cu_seqlens[row_count];
  memset(static_cast<T*>(matrix) + token_count * stride, 0,
         (row_count - token_count) * stride * sizeof(T));
}

// Each thread processes the sentences that start in its row tiles.
template <class T>
void attend_all_sentences(const AttentionBackward& backward_args) {
  const Attention& args = backward_args.forward;
  const VarlenMetadata& varlen = args.query_varlen;
  const int64_t token_count = varlen.cu_seqlens[args.query_count];
  parallel_for(ceil_div(token_count, kAttentionTile), 1, [&](int64_t first_tile, int64_t end_tile) {
    const int64_t begin = first_tile * kAttentionTile;
    const int64_t end = get_min(end_tile * kAttentionTile, token_count);
    int64_t sentence = varlen.sequence_ids[begin];
    if (varlen.cu_seqlens[sentence] < begin) ++sentence;
    for (; varlen.cu_seqlens[sentence] < end; ++sentence)
      attend_sentence<T>(backward_args, sentence);
  });
}

void run_attention(const Attention& args) {
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    AttentionBackward forward_only = {};
    forward_only.forward = args;
    zero_padding_rows<T>(args.out, args.query_varlen, args.query_count, args.get_hidden_size());
    attend_all_sentences<T>(forward_only);
  });
}

void run_attention_backward(const AttentionBackward& backward_args) {
  const Attention& args = backward_args.forward;
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    zero_padding_rows<T>(backward_args.query_grad, args.query_varlen, args.query_count,
                         args.query_stride);
    zero_padding_rows<T>(backward_args.key_value_grad, args.key_varlen, args.key_count,
                         args.key_value_stride);
    attend_all_sentences<T>(backward_args);
  });
}

}  // namespace
}  // namespace conmt
