// Built by nvcc, and through emulated.cpp by the host compiler.
#include "activation.cuh"
#include "add_norm.cuh"
#include "attention.cuh"
#include "attention_backward.cuh"
#include "beam_step.cuh"
#include "cached_attention.cuh"
#include "embedding.cuh"
#include "row_loss.cuh"
#include "topk_log_probs.cuh"
#include "update.cuh"

#ifdef __CUDACC__
#define CONMT_BUILD gpu
#else
#define CONMT_BUILD emulated
#endif

namespace conmt {

static const char* get_unavailable_reason(int device) {
  return get_kernel_error(prepare_kernel, device);
}

const CudaKernels CONMT_BUILD = {
    .get_unavailable_reason = get_unavailable_reason,
    .row_loss = launch_row_loss,
    .update = launch_update,
    .add_norm = launch_add_norm,
    .add_norm_backward = launch_add_norm_backward,
    .activation = launch_activation,
    .activation_backward = launch_activation_backward,
    .add_partial_sums = launch_add_partial_sums,
    .attention = launch_attention,
    .attention_backward = launch_attention_backward,
    .embedding = launch_embedding,
    .embedding_backward = launch_embedding_backward,
    .cached_attention = launch_cached_attention,
    .topk_log_probs = launch_topk_log_probs,
    .beam_step = launch_beam_step,
};

}  // namespace conmt
