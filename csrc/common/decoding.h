// Arguments of the kernels that decode one position. backends/primitives.py documents them.
#pragma once

#include "types.h"

namespace conmt {

struct CachedAttention {
  const void* query_key_value;
  void* cache;
  const int32_t *slots, *positions;
  const float* relative_position_bias;
  void* out;
  int64_t hypothesis_count, cache_length, head_count, head_dim, max_distance;
  float scale;
  Dtype dtype;

  // The bias of the key `distance` positions before the query.
  CONMT_INLINE float get_bias(int64_t head, int64_t distance) const {
    if (!relative_position_bias) return 0;
    return relative_position_bias[head * (2 * max_distance + 1) + max_distance -
                                  get_min(distance, max_distance)];
  }
};

struct TopKLogProbs {
  const void* logits;
  const bool* allowed_token_mask;
  float* log_probs;
  int64_t* topk_ids;
  int64_t row_count, vocab_size, row_stride, top_k, eos_id;
  Dtype dtype;
};

struct BeamState {
  int32_t *ids, *positions, *slots;
  bool* is_active;
  const int32_t* max_lengths;
  float* scores;
  int32_t* history;
  float* finished_scores;
  int32_t* finished_ids;
};

struct BeamConfig {
  const float* length_penalties;
  int64_t first_position, min_length, lookahead, eos_id;
};

struct BeamStep {
  BeamState beams;
  BeamConfig config;
  const int64_t* topk_ids;
  const float* log_probs;
  int64_t sentence_count, beam_size, top_k, n_best, cache_length;
};

}  // namespace conmt
