// Entry points of the CUDA kernels. kernels.cu is built twice: by nvcc as `gpu`, and by the host
// compiler as `emulated`, where the same kernel bodies run on host memory.
#pragma once

#include "../common/decoding.h"
#include "../common/layers.h"
#include "../common/row_loss.h"
#include "../common/update.h"

namespace conmt {

struct Stream {
  int device;
  uintptr_t handle;
};

struct Grid {
  int64_t block_count, thread_count;
  int64_t shared_bytes = 0;  // dynamic shared memory
};

// The static shared memory that a kernel with nonzero `shared_bytes` may use.
constexpr int kStaticSharedBytes = 1536;

template <class Args>
using CudaKernel = void (*)(const Args&, Stream);

struct CudaKernels {
  // Why this build cannot run on the device, or "".
  const char* (*get_unavailable_reason)(int device);
  CudaKernel<RowLoss> row_loss;
  CudaKernel<Update> update;
  CudaKernel<AddNorm> add_norm;
  CudaKernel<AddNormBackward> add_norm_backward;
  CudaKernel<Activation> activation;
  CudaKernel<ActivationBackward> activation_backward;
  CudaKernel<AddPartialSums> add_partial_sums;
  CudaKernel<Attention> attention;
  CudaKernel<AttentionBackward> attention_backward;
  CudaKernel<Embedding> embedding;
  CudaKernel<EmbeddingBackward> embedding_backward;
  CudaKernel<CachedAttention> cached_attention;
  CudaKernel<TopKLogProbs> topk_log_probs;
  CudaKernel<BeamStep> beam_step;
};

extern const CudaKernels gpu, emulated;

}  // namespace conmt
