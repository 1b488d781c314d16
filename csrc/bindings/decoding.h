// The kernels that decode one position.
#pragma once

#include "kernel_args.h"

namespace conmt {

inline void bind_cached_attention(Builds& builds) {
  using Args = CachedAttention;
  KernelArgs<Args>()
      .FIELD(query_key_value)
      .FIELD(cache)
      .FIELD(slots)
      .FIELD(positions)
      .FIELD(relative_position_bias)
      .FIELD(out)
      .FIELD(hypothesis_count)
      .FIELD(cache_length)
      .FIELD(head_count)
      .FIELD(head_dim)
      .FIELD(max_distance)
      .FIELD(scale)
      .FIELD(dtype);
  builds.bind("CachedAttention", &CpuKernels::cached_attention);
  builds.bind("CachedAttention", &CudaKernels::cached_attention);
}

inline void bind_topk_log_probs(Builds& builds) {
  using Args = TopKLogProbs;
  KernelArgs<Args>()
      .FIELD(logits)
      .FIELD(allowed_token_mask)
      .FIELD(log_probs)
      .FIELD(topk_ids)
      .FIELD(row_count)
      .FIELD(vocab_size)
      .FIELD(row_stride)
      .FIELD(top_k)
      .FIELD(eos_id)
      .FIELD(dtype);
  builds.bind("TopKLogProbs", &CpuKernels::topk_log_probs);
  builds.bind("TopKLogProbs", &CudaKernels::topk_log_probs);
}

inline void declare_beam_state() {
  using Args = BeamState;
  KernelArgs<Args>()
      .FIELD(ids)
      .FIELD(positions)
      .FIELD(slots)
      .FIELD(is_active)
      .FIELD(max_lengths)
      .FIELD(scores)
      .FIELD(history)
      .FIELD(finished_scores)
      .FIELD(finished_ids);
}

inline void declare_beam_config() {
  using Args = BeamConfig;
  KernelArgs<Args>()
      .FIELD(length_penalties)
      .FIELD(first_position)
      .FIELD(min_length)
      .FIELD(lookahead)
      .FIELD(eos_id);
}

inline void bind_beam_step(Builds& builds) {
  declare_beam_state();
  declare_beam_config();
  using Args = BeamStep;
  KernelArgs<Args>()
      .FIELD(beams)
      .FIELD(config)
      .FIELD(topk_ids)
      .FIELD(log_probs)
      .FIELD(sentence_count)
      .FIELD(beam_size)
      .FIELD(top_k)
      .FIELD(n_best)
      .FIELD(cache_length);
  builds.bind("BeamStep", &CpuKernels::beam_step);
  builds.bind("BeamStep", &CudaKernels::beam_step);
}

inline void bind_decoding(Builds& builds) {
  bind_cached_attention(builds);
  bind_topk_log_probs(builds);
  bind_beam_step(builds);
}

}  // namespace conmt
