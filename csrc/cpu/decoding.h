// The kernels that decode one position.
#pragma once

#include "../common/beam_step.h"
#include "attention.h"
#include "row_loss.h"

namespace conmt {
namespace {

template <class T>
void attend_to_cache(const CachedAttention args, int64_t hypothesis) {
  const int64_t head_dim = args.head_dim, hidden_size = args.head_count * head_dim;
  const int64_t length = args.positions[hypothesis] + 1;
  const T* query = static_cast<const T*>(args.query_key_value) + hypothesis * 3 * hidden_size;
  const auto get_cache_row = [=](int64_t position) INLINE_LAMBDA {
    return static_cast<T*>(args.cache) +
           int64_t(args.slots[hypothesis * args.cache_length + position]) * 2 * hidden_size;
  };
  memcpy(get_cache_row(length - 1), query + hidden_size, 2 * hidden_size * sizeof(T));

  float* scratch = get_thread_scratch(Tile::get_size(args.head_count, length));
  const Tile weights(scratch, args.head_count, length);
  for (int64_t position = 0; position < length; ++position) {
    const T* key = get_cache_row(position);
    if (position + 2 < length)
      prefetch_rows<T>(get_cache_row(position + 2), 0, 1, 0, 2 * hidden_size);
    for (int64_t head = 0; head < args.head_count; ++head) {
      Floats dot = {};
      for_each_vector(head * head_dim, (head + 1) * head_dim,
                      [&](int64_t offset, int64_t count) INLINE_LAMBDA {
                        dot += load(query + offset, count) * load(key + offset, count);
                      });
      weights.get_row(head)[position] =
          reduce_sum(dot) + args.get_bias(head, length - 1 - position);
    }
  }
  apply_softmax(weights, args.scale, false);
  for (int64_t head = 0; head < args.head_count; ++head) {
    for_each_vector(
        head * head_dim, (head + 1) * head_dim, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
          Floats accumulator = {};
          for (int64_t position = 0; position < length; ++position) {
            accumulator += weights.get_row(head)[position] *
                           load(get_cache_row(position) + hidden_size + offset, count);
          }
          store(static_cast<T*>(args.out) + hypothesis * hidden_size + offset, accumulator, count);
        });
  }
}

void run_cached_attention(const CachedAttention& args) {
  if (args.hypothesis_count == 0) return;
  const int64_t work = (args.positions[0] + 1) * args.head_count * args.head_dim;
  parallel_for(args.hypothesis_count, 1 + 65536 / work, [&](int64_t begin, int64_t end) {
    dispatch_dtype(args.dtype, [&](auto element) {
      for (int64_t index = begin; index < end; ++index)
        attend_to_cache<decltype(element)>(args, index);
    });
  });
}

template <class T>
void compute_topk_log_probs(const TopKLogProbs args, int64_t index, bool is_last_row) {
  RowLoss softmax = {};
  softmax.student = args.logits;
  softmax.vocab_size = args.vocab_size;
  softmax.row_stride = args.row_stride;
  softmax.objective.temperature = 1;
  float* scratch = get_thread_scratch(args.vocab_size + 2 * kLanes);
  LossRow<RowVariant<T, true, false, false>> row(softmax, index, scratch);
  row.find_maxima();
  row.compute_exponentials(!is_last_row);

  float* log_probs = args.log_probs + index * (args.top_k + 1);
  int64_t* topk_ids = args.topk_ids + index * args.top_k;
  for (int64_t rank = 0; rank < args.top_k; ++rank)
    log_probs[rank] = -INFINITY, topk_ids[rank] = args.eos_id;
  for_each_vector(0, args.vocab_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
    const Floats logits = row.student.read(offset, count, -INFINITY);
    for (uint32_t lanes = find_lanes_above(logits, log_probs[args.top_k - 1]); lanes;
         lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const float logit = logits[lane];
      int64_t rank = args.top_k - 1;
      if (!args.allowed_token_mask[offset + lane] || logit <= log_probs[rank]) continue;
      for (; rank > 0 && log_probs[rank - 1] < logit; --rank)
        log_probs[rank] = log_probs[rank - 1], topk_ids[rank] = topk_ids[rank - 1];
      log_probs[rank] = logit, topk_ids[rank] = offset + lane;
    }
  });
  log_probs[args.top_k] = row.student.read(args.eos_id, 1)[0];
  const float log_sum = logf(row.stats.hard_sum);
  for (int64_t rank = 0; rank <= args.top_k; ++rank)
    log_probs[rank] = (log_probs[rank] - row.stats.student.max) - log_sum;
}

void run_topk_log_probs(const TopKLogProbs& args) {
  parallel_for(args.row_count, 1 + 65536 / args.vocab_size, [&](int64_t begin, int64_t end) {
    dispatch_dtype(args.dtype, [&](auto element) {
      for (int64_t row = begin; row < end; ++row)
        compute_topk_log_probs<decltype(element)>(args, row, row + 1 == end);
    });
  });
}

void run_beam_step(const BeamStep& args) {
  parallel_for(args.sentence_count, 64, [&](int64_t begin, int64_t end) {
    const int64_t scratch_size = SentenceBeam::get_scratch_size(args.beam_size);
    float* scratch = get_thread_scratch(scratch_size + args.beam_size);
    for (int64_t sentence = begin; sentence < end; ++sentence) {
      if (args.beams.is_active[sentence]) {
        const SentenceBeam beam(args, sentence, scratch);
        beam.select_hypotheses();
        for (int column = 0; column < beam.get_column_count(); ++column)
          beam.update_column(column, reinterpret_cast<int32_t*>(scratch + scratch_size));
      }
      for (int64_t i = 0; i < args.beam_size; ++i)
        ++args.beams.positions[sentence * args.beam_size + i];
    }
  });
}

}  // namespace
}  // namespace conmt
