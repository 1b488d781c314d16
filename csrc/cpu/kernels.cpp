// Compiled once for each instruction set, with CONMT_SIMD as its name. The kernels sit in an
// unnamed namespace and use no library templates, so the linker cannot mix two builds.
#include "kernels.h"

#include "add_norm.h"
#include "attention.h"
#include "decoding.h"
#include "embedding.h"
#include "matmul.h"
#include "row_loss.h"
#include "update.h"

#define STRINGIFY(name) #name
#define EXPAND_AND_STRINGIFY(macro) STRINGIFY(macro)

namespace conmt {

extern const CpuKernels CONMT_SIMD = {
    .name = EXPAND_AND_STRINGIFY(CONMT_SIMD),
    .row_loss = run_row_loss,
    .update = run_update,
    .matmul = run_matmul,
    .add_norm = run_add_norm,
    .add_norm_backward = run_add_norm_backward,
    .add_partial_sums = run_add_partial_sums,
    .attention = run_attention,
    .attention_backward = run_attention_backward,
    .embedding = run_embedding,
    .embedding_backward = run_embedding_backward,
    .cached_attention = run_cached_attention,
    .topk_log_probs = run_topk_log_probs,
    .beam_step = run_beam_step,
};

}  // namespace conmt
