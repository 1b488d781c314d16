// The CPU kernels, built once for each instruction set and chosen at run time.
#pragma once

#include "../common/decoding.h"
#include "../common/layers.h"
#include "../common/matmul.h"
#include "../common/row_loss.h"
#include "../common/update.h"

namespace conmt {

template <class Args>
using CpuKernel = void (*)(const Args&);

struct CpuKernels {
  const char* name;
  CpuKernel<RowLoss> row_loss;
  CpuKernel<Update> update;
  CpuKernel<Matmul> matmul;
  CpuKernel<AddNorm> add_norm;
  CpuKernel<AddNormBackward> add_norm_backward;
  CpuKernel<AddPartialSums> add_partial_sums;
  CpuKernel<Attention> attention;
  CpuKernel<AttentionBackward> attention_backward;
  CpuKernel<Embedding> embedding;
  CpuKernel<EmbeddingBackward> embedding_backward;
  CpuKernel<CachedAttention> cached_attention;
  CpuKernel<TopKLogProbs> topk_log_probs;
  CpuKernel<BeamStep> beam_step;
};

// The builds that this processor supports, fastest first, null-terminated.
const CpuKernels* const* list_supported_builds();

// Whether the processor has Intel's matrix unit for bf16.
bool has_amx();

}  // namespace conmt
