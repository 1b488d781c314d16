// The Transformer's layers.
#pragma once

#include "kernel_args.h"

namespace conmt {

inline void bind_dropout_mask() {
  using Args = DropoutMask;
  KernelArgs<Args>().FIELD(seed).FIELD(salt).FIELD(threshold).FIELD(dropout_scale);
}

inline void bind_varlen_metadata() {
  using Args = VarlenMetadata;
  KernelArgs<Args>().FIELD(sequence_ids).FIELD(cu_seqlens).FIELD(positions);
}

inline void bind_operand() {
  using Args = Operand;
  KernelArgs<Args>().FIELD(data).FIELD(outer_stride).FIELD(inner_stride);
}

inline void bind_matmul(Builds& builds) {
  using Args = Matmul;
  KernelArgs<Args>()
      .FIELD(left)
      .FIELD(right)
      .FIELD(out)
      .FIELD(bias)
      .FIELD(gate)
      .FIELD(bias_grad)
      .FIELD(dropout)
      .FIELD(row_count)
      .FIELD(column_count)
      .FIELD(inner_size)
      .FIELD(thread_count)
      .FIELD(accumulate)
      .FIELD(relu)
      .FIELD(dtype)
      .FIELD(out_dtype);
  builds.bind("Matmul", &CpuKernels::matmul);
}

inline void bind_add_norm(Builds& builds) {
  using Args = AddNorm;
  KernelArgs<Args>()
      .FIELD(update)
      .FIELD(update_bias)
      .FIELD(residual)
      .FIELD(weight)
      .FIELD(bias)
      .FIELD(residual_sum)
      .FIELD(normed)
      .FIELD(moments)
      .FIELD(dropout)
      .FIELD(row_count)
      .FIELD(hidden_size)
      .FIELD(partition_count)
      .FIELD(eps)
      .FIELD(dtype);
  builds.bind("AddNorm", &CpuKernels::add_norm);
  builds.bind("AddNorm", &CudaKernels::add_norm);
}

inline void bind_add_norm_backward(Builds& builds) {
  using Args = AddNormBackward;
  KernelArgs<Args>()
      .FIELD(residual_sum)
      .FIELD(weight)
      .FIELD(moments)
      .FIELD(residual_sum_grad)
      .FIELD(normed_grad)
      .FIELD(update_grad)
      .FIELD(residual_grad)
      .FIELD(partial_sums)
      .FIELD(dropout)
      .FIELD(row_count)
      .FIELD(hidden_size)
      .FIELD(partition_count)
      .FIELD(subtract_mean)
      .FIELD(dtype);
  builds.bind("AddNormBackward", &CpuKernels::add_norm_backward);
  builds.bind("AddNormBackward", &CudaKernels::add_norm_backward);
}

inline void bind_activation(Builds& builds) {
  using Args = Activation;
  KernelArgs<Args>()
      .FIELD(inputs)
      .FIELD(bias)
      .FIELD(gate)
      .FIELD(out)
      .FIELD(dropout)
      .FIELD(row_count)
      .FIELD(hidden_size)
      .FIELD(partition_count)
      .FIELD(activation_type)
      .FIELD(dtype);
  builds.bind("Activation", &CudaKernels::activation);
}

inline void bind_activation_backward(Builds& builds) {
  using Args = ActivationBackward;
  KernelArgs<Args>()
      .FIELD(inputs)
      .FIELD(bias)
      .FIELD(gate)
      .FIELD(out_grad)
      .FIELD(input_grad)
      .FIELD(gate_grad)
      .FIELD(partial_sums)
      .FIELD(dropout)
      .FIELD(row_count)
      .FIELD(hidden_size)
      .FIELD(partition_count)
      .FIELD(activation_type)
      .FIELD(dtype);
  builds.bind("ActivationBackward", &CudaKernels::activation_backward);
}

inline void bind_add_partial_sums(Builds& builds) {
  using Args = AddPartialSums;
  KernelArgs<Args>()
      .FIELD(partial_sums)
      .FIELD(first_grad)
      .FIELD(second_grad)
      .FIELD(third_grad)
      .FIELD(partition_count)
      .FIELD(grad_count)
      .FIELD(hidden_size);
  builds.bind("AddPartialSums", &CpuKernels::add_partial_sums);
  builds.bind("AddPartialSums", &CudaKernels::add_partial_sums);
}

inline void bind_attention(Builds& builds) {
  using Args = Attention;
  KernelArgs<Args>()
      .FIELD(queries)
      .FIELD(key_value)
      .FIELD(query_varlen)
      .FIELD(key_varlen)
      .FIELD(relative_position_bias)
      .FIELD(out)
      .FIELD(logsumexp)
      .FIELD(query_count)
      .FIELD(key_count)
      .FIELD(query_stride)
      .FIELD(key_value_stride)
      .FIELD(head_count)
      .FIELD(head_dim)
      .FIELD(max_distance)
      .FIELD(scale)
      .FIELD(causal)
      .FIELD(dtype);
  builds.bind("Attention", &CpuKernels::attention);
  builds.bind("Attention", &CudaKernels::attention);
}

inline void bind_attention_backward(Builds& builds) {
  using Args = AttentionBackward;
  KernelArgs<Args>()
      .FIELD(forward)
      .FIELD(out_grad)
      .FIELD(query_grad)
      .FIELD(key_value_grad)
      .FIELD(position_bias_grads);
  builds.bind("AttentionBackward", &CpuKernels::attention_backward);
  builds.bind("AttentionBackward", &CudaKernels::attention_backward);
}

inline void bind_embedding(Builds& builds) {
  using Args = Embedding;
  KernelArgs<Args>()
      .FIELD(table)
      .FIELD(ids)
      .FIELD(position_table)
      .FIELD(positions)
      .FIELD(out)
      .FIELD(row_count)
      .FIELD(hidden_size)
      .FIELD(vocab_size)
      .FIELD(scale)
      .FIELD(dtype);
  builds.bind("Embedding", &CpuKernels::embedding);
  builds.bind("Embedding", &CudaKernels::embedding);
}

inline void bind_embedding_backward(Builds& builds) {
  using Args = EmbeddingBackward;
  KernelArgs<Args>()
      .FIELD(out_grad)
      .FIELD(sorted_ids)
      .FIELD(order)
      .FIELD(table_grad)
      .FIELD(row_count)
      .FIELD(hidden_size)
      .FIELD(scale)
      .FIELD(dtype);
  builds.bind("EmbeddingBackward", &CpuKernels::embedding_backward);
  builds.bind("EmbeddingBackward", &CudaKernels::embedding_backward);
}

inline void bind_layers(Builds& builds) {
  bind_dropout_mask();
  bind_varlen_metadata();
  bind_operand();
  bind_matmul(builds);
  bind_add_norm(builds);
  bind_add_norm_backward(builds);
  bind_activation(builds);
  bind_activation_backward(builds);
  bind_add_partial_sums(builds);
  bind_attention(builds);
  bind_attention_backward(builds);
  bind_embedding(builds);
  bind_embedding_backward(builds);
}

}  // namespace conmt
