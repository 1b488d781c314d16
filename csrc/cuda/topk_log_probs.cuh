// A row's log-softmax and top-k tokens. A block processes one row, and each thread keeps its best
// token. After a thread's token is selected, its warp searches that thread's tokens for the next.
#pragma once

#include "../common/decoding.h"
#include "block.cuh"

namespace conmt {
namespace {

struct Candidate {
  float logit;
  int index;

  // Ties are broken by the lower token id.
  CONMT_DEVICE bool is_better_than(Candidate other) const {
    return logit > other.logit || (logit == other.logit && index < other.index);
  }
};

struct SoftmaxSum {
  float running_max, sum;  // of e^(logit - running_max)

  CONMT_DEVICE SoftmaxSum merge(SoftmaxSum other) const {
    const float new_max = fmaxf(running_max, other.running_max);
    return {new_max, sum * fast_exp2((running_max - new_max) * kLog2e) +
                         other.sum * fast_exp2((other.running_max - new_max) * kLog2e)};
  }
};

constexpr float kMinLogit = -3e38f;  // finite, so that differences are not NaN

CONMT_DEVICE Candidate get_better(Candidate a, Candidate b) { return a.is_better_than(b) ? a : b; }

// N adjacent tokens of a row. Those past its end are -inf and not allowed.
template <class T, int N>
struct TokenGroup {
  int first, vocab_size;
  Packet<T, N> packet;
  Packet<bool, N> allowed_token_mask;

  // With N > 1, the row's stride is a multiple of N, so the whole packet lies within it.
  CONMT_DEVICE TokenGroup(const TopKLogProbs& args, const T* row, int first)
      : first(first),
        vocab_size(args.vocab_size),
        packet(load_packet<N>(row + first)),
        allowed_token_mask{} {
    if (first + N <= vocab_size) {
      allowed_token_mask = load_packet<N>(args.allowed_token_mask + first);
    } else if constexpr (N > 1) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        allowed_token_mask.words[i / 4] |=
            (first + i < vocab_size && args.allowed_token_mask[first + i]) << i % 4 * 8;
    }
  }

  CONMT_DEVICE Values<N> get_logits() const {
    Values<N> logits = widen_packet(packet);
    if (first + N > vocab_size) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        logits.data[i] = first + i < vocab_size ? logits.data[i] : -INFINITY;
    }
    return logits;
  }

  // Updates `best` to the best allowed token that ranks below `bound`. `best` must have a lower id.
  CONMT_DEVICE void update_best(Candidate& best, Candidate bound) const {
    const Values<N> logits = widen_packet(packet);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Candidate candidate = {logits.data[i], first + i};
      const bool is_allowed = allowed_token_mask.words[i / 4] >> i % 4 * 8 & 1;
      if (is_allowed && candidate.logit > best.logit && bound.is_better_than(candidate))
        best = candidate;
    }
  }
};

template <class T, int N>
__global__ void __launch_bounds__(1024) topk_log_probs_kernel(const TopKLogProbs args) {
  const T* row = static_cast<const T*>(args.logits) + blockIdx.x * args.row_stride;
  const int vocab_size = args.vocab_size, step = blockDim.x * N;
  const Candidate no_candidate = {-INFINITY, -1};
  const SoftmaxSum empty_sum = {kMinLogit, 0};
  Candidate thread_best = no_candidate;
  SoftmaxSum thread_sum = empty_sum;
#pragma unroll 2
  for (int first = threadIdx.x * N; first < vocab_size; first += step) {
    const TokenGroup<T, N> group(args, row, first);
    const Values<N> logits = group.get_logits();
    float group_max = -INFINITY;
#pragma unroll
    for (int i = 0; i < N; ++i) group_max = fmaxf(group_max, logits.data[i]);
    if (group_max > thread_best.logit) group.update_best(thread_best, {INFINITY, -1});
    const float new_max = fmaxf(thread_sum.running_max, group_max);
    thread_sum = {new_max, thread_sum.sum * fast_exp2((thread_sum.running_max - new_max) * kLog2e)};
#pragma unroll
    for (int i = 0; i < N; ++i) thread_sum.sum += fast_exp2((logits.data[i] - new_max) * kLog2e);
  }
  const SoftmaxSum row_sum =
      reduce_block(thread_sum, empty_sum, [](SoftmaxSum a, SoftmaxSum b) { return a.merge(b); });
  const float log_sum = logf(row_sum.sum);

  float* log_probs = args.log_probs + blockIdx.x * (args.top_k + 1);
  if (threadIdx.x == 0)
    log_probs[args.top_k] = (widen(row[args.eos_id]) - row_sum.running_max) - log_sum;
  for (int rank = 0; rank < args.top_k; ++rank) {
    const Candidate row_best = reduce_block(
        thread_best, no_candidate, [](Candidate a, Candidate b) { return get_better(a, b); });
    if (threadIdx.x == 0) {
      log_probs[rank] = (row_best.logit - row_sum.running_max) - log_sum;
      args.topk_ids[blockIdx.x * args.top_k + rank] =
          row_best.index < 0 ? args.eos_id : row_best.index;
    }
    const unsigned owner = row_best.index % step / N;
    if (row_best.index < 0 || rank + 1 == args.top_k || owner / 32 != threadIdx.x / 32) continue;
    Candidate next = no_candidate;
    for (int first = owner * N + threadIdx.x % 32 * step; first < vocab_size; first += 32 * step)
      TokenGroup<T, N>(args, row, first).update_best(next, row_best);
    for (int mask = 16; mask > 0; mask /= 2) next = get_better(next, shuffle_xor(next, mask));
    if (threadIdx.x == owner) thread_best = next;
  }
}

void launch_topk_log_probs(const TopKLogProbs& args, Stream stream) {
  // Few rows leave multiprocessors idle, so they get the largest blocks.
  const int max_threads = args.row_count < 512 ? 1024 : 256;
  const Grid grid = {args.row_count,
                     get_min(round_up(ceil_div(args.vocab_size, 32), 32), max_threads)};
  const bool is_aligned = args.row_stride % 8 == 0 && uintptr_t(args.logits) % 16 == 0 &&
                          uintptr_t(args.allowed_token_mask) % 8 == 0;
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    launch(is_aligned ? topk_log_probs_kernel<T, 8> : topk_log_probs_kernel<T, 1>, grid, stream,
           args);
  });
}

}  // namespace
}  // namespace conmt
