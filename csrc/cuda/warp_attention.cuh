// Attention and its gradients in registers, for the common case on sm_80 and up: 16-bit elements,
// heads of 32 or 64 columns and no relative position bias. attention.cuh handles every other case.
//
// A warp processes 16 packed rows of one head, and iterates over the rows that they interact with.
#pragma once

#include "warp_fragments.cuh"

namespace conmt {
namespace {

constexpr int kAttentionWarps = 4;  // per block; they process adjacent rows, which share keys

// This warp's head of each operand, as a pointer into row 0.
template <class T, int kHeadDim>
struct WarpTask {
  int head, first_row;
  const T *queries, *keys, *values;

  CONMT_DEVICE explicit WarpTask(const Attention& args)
      : head(blockIdx.x % int(args.head_count)),
        first_row((blockIdx.x / int(args.head_count) * kAttentionWarps + threadIdx.x / 32) *
                  kFragmentRows),
        queries(get_head(args.queries)),
        keys(get_head(args.key_value) + args.get_key_column()),
        values(keys + args.get_hidden_size()) {}

  CONMT_DEVICE T* get_head(const void* matrix) const {
    return static_cast<T*>(const_cast<void*>(matrix)) + head * kHeadDim;
  }
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__(32 * kAttentionWarps, kIsSm90OrLater ? 4 : 3)
    warp_attention_kernel(const Attention args) {
  using Fragment = HeadFragment<T, kHeadDim>;
  const WarpTask<T, kHeadDim> task(args);
  const Range query_rows = {task.first_row, int(args.query_count)};
  const Fragment queries(task.queries, args.query_stride, query_rows);
  const Range visible[2] = {get_key_range(args, task.first_row + get_lane_row(0), 1),
                            get_key_range(args, task.first_row + get_lane_row(1), 1)};

  // The online softmax of each row: its running maximum, and this lane's partial sum.
  float row_maxima[2] = {kMaskedScore, kMaskedScore}, sums[2] = {};
  HeadAccumulator<T, kHeadDim> out;
  for (Range remaining = get_key_range(args, task.first_row, kFragmentRows);
       remaining.begin < remaining.end; remaining.begin += kFragmentRows) {
    const Fragment keys(task.keys, args.key_value_stride, remaining);
    const Fragment values(task.values, args.key_value_stride, remaining);
    ScoreFragment scores = queries.multiply_transposed(keys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float running_max = row_maxima[half];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        float& score = scores.get(half, index);
        const bool is_visible = visible[half].contains(remaining.begin + scores.get_column(index));
        score = is_visible ? score * (args.scale * kLog2e) : -INFINITY;
        running_max = fmaxf(running_max, score);
      }
      running_max = reduce_row_max(running_max);
      const float rescale = fast_exp2(row_maxima[half] - running_max);
      row_maxima[half] = running_max;
      sums[half] *= rescale;
      out.scale_row(half, rescale);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        float& score = scores.get(half, index);
        score = fast_exp2(score - running_max);
        sums[half] += score;
      }
    }
    out.add_product(scores, values);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sum = sum_over_row(sums[half]);
    if (sum == 0) sum = 1;  // a padding row
    out.store_row(half, 1 / sum, task.get_head(args.out), args.get_hidden_size(), query_rows);
    const int query = task.first_row + get_lane_row(half);
    if (query < args.query_count && threadIdx.x % 4 == 0) {
      args.logsumexp[query * args.head_count + task.head] = row_maxima[half] + log2f(sum);
    }
  }
}

// The backward pass's inputs for 16 queries.
template <class T, int kHeadDim>
struct QueryFragments {
  HeadFragment<T, kHeadDim> queries, out_grads;
  // For each of the lane's rows: log2 of the softmax's sum, and the dot product out_grad . out.
  Values<2> row_stats[2];

  CONMT_DEVICE QueryFragments(const AttentionBackward& backward_args,
                              const WarpTask<T, kHeadDim>& task, Range rows)
      : queries(task.queries, backward_args.forward.query_stride, rows),
        out_grads(task.get_head(backward_args.out_grad), backward_args.forward.get_hidden_size(),
                  rows) {
    const Attention& args = backward_args.forward;
    const HeadFragment<T, kHeadDim> outs(task.get_head(args.out), args.get_hidden_size(), rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = rows.begin + get_lane_row(half);
      row_stats[half].data[0] =
          query < rows.end ? args.logsumexp[query * args.head_count + task.head] : 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_stats[half].data[1] = out_grads.compute_row_dot(outs, half);
    }
  }
};

// Replaces a score by its attention weight, and the weight's gradient by the score's.
CONMT_DEVICE void differentiate_softmax(float& score, float& grad, bool is_visible, float scale,
                                        Values<2> row_stats) {
  score = is_visible ? fast_exp2(score * (scale * kLog2e) - row_stats.data[0]) : 0;
  grad = score * (grad - row_stats.data[1]);
}

template <class T, int kHeadDim>
CONMT_DEVICE void write_query_grads(const AttentionBackward& backward_args,
                                    const WarpTask<T, kHeadDim>& task) {
  const Attention& args = backward_args.forward;
  const Range query_rows = {task.first_row, int(args.query_count)};
  const Range visible[2] = {get_key_range(args, task.first_row + get_lane_row(0), 1),
                            get_key_range(args, task.first_row + get_lane_row(1), 1)};
  Range remaining = get_key_range(args, task.first_row, kFragmentRows);
  const QueryFragments<T, kHeadDim> query_fragments(backward_args, task, query_rows);

  HeadAccumulator<T, kHeadDim> query_grads;
  for (; remaining.begin < remaining.end; remaining.begin += kFragmentRows) {
    const HeadFragment<T, kHeadDim> keys(task.keys, args.key_value_stride, remaining);
    const HeadFragment<T, kHeadDim> values(task.values, args.key_value_stride, remaining);
    ScoreFragment scores = query_fragments.queries.multiply_transposed(keys);
    ScoreFragment grads = query_fragments.out_grads.multiply_transposed(values);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const bool is_visible = visible[half].contains(remaining.begin + scores.get_column(index));
        differentiate_softmax(scores.get(half, index), grads.get(half, index), is_visible,
                              args.scale, query_fragments.row_stats[half]);
      }
    }
    query_grads.add_product(grads, keys);
  }
  T* const head = task.get_head(backward_args.query_grad);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    query_grads.store_row(half, args.scale, head, args.query_stride, query_rows);
  }
}

// Here the scores are transposed: a row is a key, and a column is a query.
template <class T, int kHeadDim>
CONMT_DEVICE void write_key_value_grads(const AttentionBackward& backward_args,
                                        const WarpTask<T, kHeadDim>& task) {
  const Attention& args = backward_args.forward;
  const Range key_rows = {task.first_row, int(args.key_count)};
  const HeadFragment<T, kHeadDim> keys(task.keys, args.key_value_stride, key_rows);
  const HeadFragment<T, kHeadDim> values(task.values, args.key_value_stride, key_rows);
  const Range query_ranges[2] = {get_query_range(args, task.first_row + get_lane_row(0), 1),
                                 get_query_range(args, task.first_row + get_lane_row(1), 1)};

  HeadAccumulator<T, kHeadDim> key_grads, value_grads;
  for (Range remaining = get_query_range(args, task.first_row, kFragmentRows);
       remaining.begin < remaining.end; remaining.begin += kFragmentRows) {
    const QueryFragments<T, kHeadDim> query_fragments(backward_args, task, remaining);
    ScoreFragment scores = keys.multiply_transposed(query_fragments.queries);
    ScoreFragment grads = values.multiply_transposed(query_fragments.out_grads);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int column = scores.get_column(index);
      const Values<2> row_stats =
          shuffle_from(query_fragments.row_stats[index / 2], column % 8 * 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        differentiate_softmax(scores.get(half, index), grads.get(half, index),
                              query_ranges[half].contains(remaining.begin + column), args.scale,
                              row_stats);
      }
    }
    key_grads.add_product(grads, query_fragments.queries);
    value_grads.add_product(scores, query_fragments.out_grads);
  }
  T* const head = task.get_head(backward_args.key_value_grad) + args.get_key_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    key_grads.store_row(half, args.scale, head, args.key_value_stride, key_rows);
    value_grads.store_row(half, 1, head + args.get_hidden_size(), args.key_value_stride, key_rows);
  }
}

// Both passes recompute the attention weights, so no atomics are needed. The second finds most of
// its operands in the cache.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(32 * kAttentionWarps, kIsSm90OrLater ? 3 : 2)
    warp_attention_backward_kernel(const AttentionBackward backward_args) {
  const WarpTask<T, kHeadDim> task(backward_args.forward);
  if (task.first_row < backward_args.forward.query_count) write_query_grads(backward_args, task);
  if (task.first_row < backward_args.forward.key_count) write_key_value_grads(backward_args, task);
}

// Calls body(element, kHeadDim, grid for `row_count` rows) if these kernels support the arguments,
// and returns whether they do.
template <class Body>
bool dispatch_warp_attention(const Attention& args, int64_t row_count, Stream stream, Body body) {
  return dispatch_dtype(args.dtype, [&](auto element) {
    if constexpr (sizeof element == 2) {
      if (args.relative_position_bias || !has_warp_mma(stream.device)) return false;
      const Grid grid = {args.head_count * ceil_div(row_count, kAttentionWarps * kFragmentRows),
                         32 * kAttentionWarps};
      if (args.head_dim == 32) return body(element, Constant<32>{}, grid), true;
      if (args.head_dim == 64) return body(element, Constant<64>{}, grid), true;
    }
    return false;
  });
}

bool try_warp_attention(const Attention& args, Stream stream) {
  return dispatch_warp_attention(
      args, args.query_count, stream, [&](auto element, auto head_dim, Grid grid) {
        launch(warp_attention_kernel<decltype(element), decltype(head_dim)::value>, grid, stream,
               args);
      });
}

bool try_warp_attention_backward(const AttentionBackward& backward_args, Stream stream) {
  const Attention& args = backward_args.forward;
  const int64_t row_count = args.query_count > args.key_count ? args.query_count : args.key_count;
  return dispatch_warp_attention(
      args, row_count, stream, [&](auto element, auto head_dim, Grid grid) {
        launch(warp_attention_backward_kernel<decltype(element), decltype(head_dim)::value>, grid,
               stream, backward_args);
      });
}

}  // namespace
}  // namespace conmt
