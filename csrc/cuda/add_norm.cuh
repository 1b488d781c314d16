// Fused bias, dropout, residual sum and LayerNorm. A thread group holds a row in its registers, so
// each tensor is read or written once.
#pragma once

#include "partial_sums.cuh"

namespace conmt {
namespace {

constexpr int kMaxVectors = 4;  // per thread
constexpr int kMaxHiddenSize = kMaxVectors * kVecSize * kLayerThreads;

// The threads that process one row. `size` is a power of two.
struct ThreadGroup {
  int size;

  CONMT_DEVICE int get_group_count() const { return kLayerThreads / size; }
  CONMT_DEVICE int get_index() const { return threadIdx.x / size; }

  // A group without a row gets an empty slice, and still participates in the reductions.
  CONMT_DEVICE ColumnSlice get_columns(int vector, int hidden_size, bool has_row = true) const {
    return {int(vector * size + threadIdx.x % size) * kVecSize, has_row ? hidden_size : 0};
  }

  // All of the block's threads must call it together.
  template <int N>
  CONMT_DEVICE Values<N> reduce_sum(Values<N> values) const {
    __shared__ Values<N> warp_results[kLayerThreads / 32];
    for (int mask = get_min(size, 32) / 2; mask > 0; mask /= 2) {
      values = values + shuffle_xor(values, mask);
    }
    if (size <= 32) return values;
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = values;
    __syncthreads();
    const int warp_count = size / 32;
    values = {};
    for (int warp = 0; warp < warp_count; ++warp)
      values = values + warp_results[get_index() * warp_count + warp];
    return values;
  }

  CONMT_DEVICE float reduce_sum(float value) const { return reduce_sum(Values<1>{value}).data[0]; }
};

// Each thread group processes one row.
template <class T, int kVecCount>
__global__ void __launch_bounds__(kLayerThreads)
    add_norm_kernel(const AddNorm args, ThreadGroup group) {
  const Dropout dropout(args.dropout);
  const int64_t row = int64_t(blockIdx.x) * group.get_group_count() + group.get_index();
  const int64_t row_offset = row * args.hidden_size;
  const bool has_row = row < args.row_count;

  // All loads are issued before the first one is used, so that their latencies overlap.
  Packet<T, kVecSize> updates[kVecCount], residuals[kVecCount];
#pragma unroll
  for (int vector = 0; vector < kVecCount; ++vector) {
    const ColumnSlice columns = group.get_columns(vector, args.hidden_size, has_row);
    updates[vector] = columns.read<T>(args.update, row_offset);
    residuals[vector] = columns.read<T>(args.residual, row_offset);
  }

  Vector8 residual_sums[kVecCount];
  float sum = 0;
#pragma unroll
  for (int vector = 0; vector < kVecCount; ++vector) {
    const ColumnSlice columns = group.get_columns(vector, args.hidden_size, has_row);
    Vector8 values = widen_packet(updates[vector]) + columns.load<T>(args.update_bias);
    values = apply_dropout(dropout, values, row_offset + columns.column) +
             widen_packet(residuals[vector]);
    columns.store<T>(args.residual_sum, row_offset, values);
    // Rounded, to match the backward pass.
    residual_sums[vector] = widen_packet(narrow_packet<T>(values));
    sum += sum_elements(residual_sums[vector]);
  }
  const float mean = args.bias ? group.reduce_sum(sum) / args.hidden_size : 0;

  float squares = 0;
#pragma unroll
  for (int vector = 0; vector < kVecCount; ++vector) {
    if (group.get_columns(vector, args.hidden_size).is_in_bounds())
      residual_sums[vector] = residual_sums[vector] - mean;
    squares += sum_elements(residual_sums[vector] * residual_sums[vector]);
  }
  const float inverse_std = rsqrtf(group.reduce_sum(squares) / args.hidden_size + args.eps);
  if (has_row && threadIdx.x % group.size == 0) {
    args.moments[2 * row] = mean;
    args.moments[2 * row + 1] = inverse_std;
  }

#pragma unroll
  for (int vector = 0; vector < kVecCount; ++vector) {
    const ColumnSlice columns = group.get_columns(vector, args.hidden_size, has_row);
    const Vector8 scaled = residual_sums[vector] * inverse_std * columns.load<T>(args.weight);
    columns.store<T>(args.normed, row_offset, scaled + columns.load<T>(args.bias));
  }
}

// Each block processes one partition of the rows.
template <class T, int kVecCount>
__global__ void __launch_bounds__(kLayerThreads,
                                  kIsSm90OrLater && kVecCount * sizeof(T) <= 4 ? 2 : 1)
    add_norm_backward_kernel(const AddNormBackward args, ThreadGroup group) {
  const Dropout dropout(args.dropout);
  const RowRange rows(args.row_count, args.partition_count, blockIdx.x);
  Vector8 param_grads[kNormGradCount][kVecCount] = {};

  for (int64_t first_row = rows.begin; first_row < rows.end; first_row += group.get_group_count()) {
    const int64_t row = first_row + group.get_index();
    const int64_t row_offset = row * args.hidden_size;
    const bool has_row = row < rows.end;
    const float mean = has_row ? args.moments[2 * row] : 0;
    const float inverse_std = has_row ? args.moments[2 * row + 1] : 0;

    // Limited by registers.
    constexpr int kPrefetchedVectors = kVecCount < kMaxVectors ? kVecCount : 0;
    Packet<T, kVecSize> normed_grads[kVecCount], residual_sums[kVecCount],
        residual_sum_grads[kVecCount];
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      const ColumnSlice columns = group.get_columns(vector, args.hidden_size, has_row);
      normed_grads[vector] = columns.read<T>(args.normed_grad, row_offset);
      residual_sums[vector] = columns.read<T>(args.residual_sum, row_offset);
      if (vector < kPrefetchedVectors)
        residual_sum_grads[vector] = columns.read<T>(args.residual_sum_grad, row_offset);
    }

    Vector8 x_hats[kVecCount], x_hat_grads[kVecCount];
    Values<2> row_sums = {};
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      const ColumnSlice columns = group.get_columns(vector, args.hidden_size, has_row);
      const Vector8 grad = widen_packet(normed_grads[vector]);
      x_hats[vector] = (widen_packet(residual_sums[vector]) - mean) * inverse_std;
      x_hat_grads[vector] = grad * columns.load<T>(args.weight);
      param_grads[kWeightGrad][vector] = param_grads[kWeightGrad][vector] + grad * x_hats[vector];
      param_grads[kBiasGrad][vector] = param_grads[kBiasGrad][vector] + grad;
      row_sums.data[0] += sum_elements(x_hat_grads[vector]);
      row_sums.data[1] += sum_elements(x_hat_grads[vector] * x_hats[vector]);
    }
    row_sums = group.reduce_sum(row_sums) * (1.0f / args.hidden_size);
    const float mean_grad = args.subtract_mean ? row_sums.data[0] : 0;
    const float mean_dot = row_sums.data[1];

#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      const ColumnSlice columns = group.get_columns(vector, args.hidden_size, has_row);
      Vector8 grad = (x_hat_grads[vector] - mean_grad - x_hats[vector] * mean_dot) * inverse_std;
      if (vector >= kPrefetchedVectors)
        residual_sum_grads[vector] = columns.read<T>(args.residual_sum_grad, row_offset);
      grad = grad + widen_packet(residual_sum_grads[vector]);
      if (args.residual_grad) columns.store<T>(args.residual_grad, row_offset, grad);
      grad = apply_dropout(dropout, grad, row_offset + columns.column);
      columns.store<T>(args.update_grad, row_offset, grad);
      param_grads[kUpdateBiasGrad][vector] = param_grads[kUpdateBiasGrad][vector] + grad;
    }
  }

#pragma unroll
  for (int grad_index = 0; grad_index < kNormGradCount; ++grad_index) {
#pragma unroll
    for (int vector = 0; vector < kVecCount; ++vector) {
      const Vector8 total = sum_over_groups(param_grads[grad_index][vector], group.size);
      const ColumnSlice columns =
          group.get_columns(vector, args.hidden_size, group.get_index() == 0);
      columns.store<float>(args.partial_sums,
                           (blockIdx.x * kNormGradCount + grad_index) * args.hidden_size, total);
    }
  }
}

// Calls body(element, vectors per thread, group). A group of one warp needs no barrier, so it is
// used for up to `max_warp_vectors` vectors per thread.
template <class Args, class Body>
void dispatch_thread_group(const Args& args, int max_warp_vectors, Body body) {
  if (args.hidden_size > kMaxHiddenSize)
    throw std::length_error("hidden_size (" + std::to_string(args.hidden_size) +
                            ") must be at most " + std::to_string(kMaxHiddenSize) +
                            " in the CUDA norm kernel");
  ThreadGroup group = {1};
  while (group.size < 32 && group.size * kVecSize < args.hidden_size) group.size *= 2;
  while (group.size < kLayerThreads && group.size * kVecSize * max_warp_vectors < args.hidden_size)
    group.size *= 2;
  dispatch_dtype(args.dtype, [&](auto element) {
    if (group.size * kVecSize >= args.hidden_size) return body(element, Constant<1>{}, group);
    if (group.size * kVecSize * 2 >= args.hidden_size) return body(element, Constant<2>{}, group);
    return body(element, Constant<kMaxVectors>{}, group);
  });
}

void launch_add_norm(const AddNorm& args, Stream stream) {
  dispatch_thread_group(args, kMaxVectors, [&](auto element, auto vector_count, ThreadGroup group) {
    const Grid grid = {ceil_div(args.row_count * group.size, kLayerThreads), kLayerThreads};
    launch(add_norm_kernel<decltype(element), decltype(vector_count)::value>, grid, stream, args,
           group);
  });
}

void launch_add_norm_backward(const AddNormBackward& args, Stream stream) {
  dispatch_thread_group(args, 2, [&](auto element, auto vector_count, ThreadGroup group) {
    launch(add_norm_backward_kernel<decltype(element), decltype(vector_count)::value>,
           {args.partition_count, kLayerThreads}, stream, args, group);
  });
}

}  // namespace
}  // namespace conmt
