// Fused bias, dropout, residual sum and LayerNorm.
#pragma once

#include "dropout.h"
#include "partial_sums.h"

namespace conmt {
namespace {

template <class T>
void compute_add_norm_rows(const AddNorm args, int64_t begin, int64_t end) {
  const Dropout dropout(args.dropout);
  const int64_t hidden_size = args.hidden_size;
  const T* update = static_cast<const T*>(args.update);
  const T* update_bias = static_cast<const T*>(args.update_bias);
  const T* residual = static_cast<const T*>(args.residual);
  const T* weight = static_cast<const T*>(args.weight);
  const T* bias = static_cast<const T*>(args.bias);
  for (int64_t row = begin; row < end; ++row) {
    const int64_t row_offset = row * hidden_size;
    T* residual_sum = static_cast<T*>(args.residual_sum) + row_offset;
    T* normed = static_cast<T*>(args.normed) + row_offset;
    Floats sum = {}, squares = {};
    for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      Floats values = load(update + row_offset + offset, count);
      if (update_bias) values += load(update_bias + offset, count);
      values = apply_dropout(dropout, values, row_offset + offset);
      if (residual) values += load(residual + row_offset + offset, count);
      store(residual_sum + offset, values, count);
      sum += load(residual_sum + offset, count);  // rounded, to match the backward pass
    });
    const float mean = bias ? reduce_sum(sum) / hidden_size : 0;
    for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Floats centered = load(residual_sum + offset, count, mean) - mean;
      squares += centered * centered;
    });
    const float inverse_std = 1 / sqrtf(reduce_sum(squares) / hidden_size + args.eps);
    args.moments[2 * row] = mean;
    args.moments[2 * row + 1] = inverse_std;
    for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Floats x_hat = (load(residual_sum + offset, count) - mean) * inverse_std;
      const Floats shift = bias ? load(bias + offset, count) : Floats{};
      store(normed + offset, x_hat * load(weight + offset, count) + shift, count);
    });
  }
}

template <class T>
void compute_add_norm_backward_rows(const AddNormBackward args, int64_t partition, int64_t begin,
                                    int64_t end) {
  const Dropout dropout(args.dropout);
  const int64_t hidden_size = args.hidden_size;
  const T* weight = static_cast<const T*>(args.weight);
  const T* residual_sum_grad = static_cast<const T*>(args.residual_sum_grad);
  T* update_grad = static_cast<T*>(args.update_grad);
  T* residual_grad = static_cast<T*>(args.residual_grad);
  float* partial_sums = args.partial_sums + partition * kNormGradCount * hidden_size;
  memset(partial_sums, 0, kNormGradCount * hidden_size * sizeof(float));
  for (int64_t row = begin; row < end; ++row) {
    const int64_t row_offset = row * hidden_size;
    const T* residual_sum = static_cast<const T*>(args.residual_sum) + row_offset;
    const T* normed_grad = static_cast<const T*>(args.normed_grad) + row_offset;
    const float mean = args.moments[2 * row];
    const float inverse_std = args.moments[2 * row + 1];
    Floats sum = {}, dot = {};
    for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Floats x_hat = (load(residual_sum + offset, count) - mean) * inverse_std;
      const Floats grad = load(normed_grad + offset, count);
      accumulate_vector(partial_sums + kWeightGrad * hidden_size + offset, grad * x_hat, count);
      accumulate_vector(partial_sums + kBiasGrad * hidden_size + offset, grad, count);
      const Floats x_hat_grad = grad * load(weight + offset, count);
      sum += x_hat_grad;
      dot += x_hat_grad * x_hat;
    });
    const float mean_grad = args.subtract_mean ? reduce_sum(sum) / hidden_size : 0;
    const float mean_dot = reduce_sum(dot) / hidden_size;
    for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Floats x_hat = (load(residual_sum + offset, count) - mean) * inverse_std;
      const Floats x_hat_grad = load(normed_grad + offset, count) * load(weight + offset, count);
      Floats grad = (x_hat_grad - mean_grad - x_hat * mean_dot) * inverse_std;
      if (residual_sum_grad) grad += load(residual_sum_grad + row_offset + offset, count);
      if (residual_grad) store(residual_grad + row_offset + offset, grad, count);
      grad = apply_dropout(dropout, grad, row_offset + offset);
      store(update_grad + row_offset + offset, grad, count);
      accumulate_vector(partial_sums + kUpdateBiasGrad * hidden_size + offset, grad, count);
    });
  }
}

void run_add_norm(const AddNorm& args) {
  for_each_partition(args, [&](auto element, int64_t, int64_t begin, int64_t end) {
    compute_add_norm_rows<decltype(element)>(args, begin, end);
  });
}

void run_add_norm_backward(const AddNormBackward& args) {
  for_each_partition(args, [&](auto element, int64_t partition, int64_t begin, int64_t end) {
    compute_add_norm_backward_rows<decltype(element)>(args, partition, begin, end);
  });
}

}  // namespace
}  // namespace conmt
