// Arguments of the Transformer's layer kernels. backends/primitives.py documents them.
//
// No kernel uses atomics. A reduction over rows writes `partition_count` partial sums, which
// AddPartialSums then reduces in a fixed order.
#pragma once

#include "dropout.h"
#include "types.h"

namespace conmt {

struct AddNorm {
  const void *update, *update_bias, *residual, *weight, *bias;
  void *residual_sum, *normed;
  float* moments;
  DropoutMask dropout;
  int64_t row_count, hidden_size, partition_count;
  float eps;
  Dtype dtype;
};

struct AddNormBackward {
  const void *residual_sum, *weight;
  const float* moments;
  const void *residual_sum_grad, *normed_grad;
  void *update_grad, *residual_grad;
  float* partial_sums;
  DropoutMask dropout;
  int64_t row_count, hidden_size, partition_count;
  bool subtract_mean;
  Dtype dtype;
};

// The gradients whose partial sums AddNormBackward writes for each partition.
enum NormGrad { kWeightGrad, kBiasGrad, kUpdateBiasGrad, kNormGradCount };

// The codes of `ACTIVATIONS` in backends/primitives.py.
enum ActivationType { kIdentity, kRelu, kGelu, kTanhGelu, kSilu };

struct Activation {
  const void *inputs, *bias, *gate;
  void* out;
  DropoutMask dropout;
  int64_t row_count, hidden_size, partition_count, activation_type;
  Dtype dtype;
};

struct ActivationBackward {
  const void *inputs, *bias, *gate, *out_grad;
  void *input_grad, *gate_grad;
  float* partial_sums;
  DropoutMask dropout;
  int64_t row_count, hidden_size, partition_count, activation_type;
  Dtype dtype;
};

struct AddPartialSums {
  const float* partial_sums;
  float *first_grad, *second_grad, *third_grad;
  int64_t partition_count, grad_count, hidden_size;
};

struct VarlenMetadata {
  const int32_t *sequence_ids, *cu_seqlens, *positions;
};

constexpr int kAttentionTile = 32;  // rows

struct Attention {
  const void *queries, *key_value;
  VarlenMetadata query_varlen, key_varlen;
  const float* relative_position_bias;
  void* out;
  float* logsumexp;
  int64_t query_count, key_count, query_stride, key_value_stride;
  int64_t head_count, head_dim, max_distance;
  float scale;
  bool causal;
  Dtype dtype;

  CONMT_INLINE int64_t get_hidden_size() const { return head_count * head_dim; }
  // The last columns of `key_value` are the keys and then the values.
  CONMT_INLINE int64_t get_key_column() const { return key_value_stride - 2 * get_hidden_size(); }
  CONMT_INLINE int64_t get_distance_count() const { return 2 * max_distance + 1; }
  CONMT_INLINE int get_bias_index(int distance) const {
    const int limit = max_distance;
    return limit + (distance < -limit ? -limit : distance > limit ? limit : distance);
  }
};

struct AttentionBackward {
  Attention forward;
  const void* out_grad;
  void *query_grad, *key_value_grad;
  float* position_bias_grads;
};

struct Embedding {
  const void* table;
  const int32_t* ids;
  const float* position_table;
  const int32_t* positions;
  void* out;
  int64_t row_count, hidden_size, vocab_size;
  float scale;
  Dtype dtype;
};

struct EmbeddingBackward {
  const void* out_grad;
  const int32_t* sorted_ids;
  const int64_t* order;
  float* table_grad;
  int64_t row_count, hidden_size;
  float scale;
  Dtype dtype;
};

}  // namespace conmt
