// One step of beam search. backends/reference/decoding.py is the PyTorch equivalent.
//
// A step has two phases. One thread selects the hypotheses of a sentence, and then each column of
// its tables is updated independently, which a GPU does in parallel.
#pragma once

#include "decoding.h"

namespace conmt {

// The beam of one active sentence. Construct it before either phase starts.
class SentenceBeam {
 public:
  // The size of `scratch`, in 4-byte words. Both phases must be given the same memory.
  static CONMT_INLINE int64_t get_scratch_size(int64_t beam_size) { return 4 * beam_size; }

  CONMT_INLINE SentenceBeam(const BeamStep& args, int64_t sentence, float* scratch)
      : args(args),
        sentence(sentence),
        first(sentence * args.beam_size),
        beam_size(args.beam_size),
        position(args.beams.positions[first]),
        token_count(position - args.config.first_position),
        max_length(args.beams.max_lengths[sentence]),
        scores(args.beams.scores + first),
        finished_scores(args.beams.finished_scores + sentence * args.n_best),
        new_scores(scratch),
        parents(reinterpret_cast<int32_t*>(scratch + beam_size)),
        taken_counts(parents + beam_size),
        finished_ranks(taken_counts + beam_size) {}

  CONMT_INLINE void select_hypotheses() const {
    select_continuations();
    for (int i = 0; i < beam_size; ++i)
      finished_ranks[i] = is_finished(i) ? insert_finished_score(i) : -1;
    args.beams.is_active[sentence] = can_improve();
    for (int i = 0; i < beam_size; ++i) scores[i] = new_scores[i];
  }

  CONMT_INLINE int get_column_count() const { return position + 1; }

  // `buffer` must hold `beam_size` elements.
  CONMT_INLINE void update_column(int column, int32_t* buffer) const {
    reorder_column(args.beams.slots + first * args.cache_length + column, buffer);
    int32_t* history = args.beams.history + first * args.cache_length + column;
    if (column < token_count) {
      insert_finished_ids(
          history, args.beams.finished_ids + sentence * args.n_best * args.cache_length + column);
      reorder_column(history, buffer);
    } else if (column == token_count) {
      for (int i = 0; i < beam_size; ++i)
        history[i * args.cache_length] = args.beams.ids[first + i];
    }
  }

 private:
  // `rank` indexes the hypothesis's top-k tokens; rank `top_k` is EOS.
  CONMT_INLINE float get_candidate_score(int hypothesis, int rank) const {
    return scores[hypothesis] + args.log_probs[(first + hypothesis) * (args.top_k + 1) + rank];
  }

  // Each hypothesis's tokens are in descending order, so this merges sorted lists.
  CONMT_INLINE void select_continuations() const {
    for (int i = 0; i < beam_size; ++i) taken_counts[i] = 0;
    for (int index = 0; index < beam_size; ++index) {
      int parent = -1;
      float best_score = 0;
      for (int i = 0; i < beam_size; ++i) {
        if (taken_counts[i] == args.top_k) continue;
        const float candidate_score = get_candidate_score(i, taken_counts[i]);
        if (parent < 0 || candidate_score > best_score) parent = i, best_score = candidate_score;
      }
      parents[index] = parent;
      new_scores[index] = best_score;
      args.beams.ids[first + index] =
          args.topk_ids[(first + parent) * args.top_k + taken_counts[parent]];
      ++taken_counts[parent];
    }
  }

  // A hypothesis finishes if its EOS ranks within the beam, or at `max_length`.
  CONMT_INLINE bool is_finished(int hypothesis) const {
    if (token_count < args.config.min_length) return false;
    const float candidate_score = get_candidate_score(hypothesis, args.top_k);
    int better_count = 0;
    for (int other = 0; other < beam_size; ++other)
      better_count += (new_scores[other] > candidate_score) +
                      (get_candidate_score(other, args.top_k) > candidate_score);
    return better_count < beam_size || token_count + 1 == max_length;
  }

  // Returns the hypothesis's rank in the n-best list, or -1 if its score is too low.
  CONMT_INLINE int insert_finished_score(int hypothesis) const {
    const float score =
        get_candidate_score(hypothesis, args.top_k) / args.config.length_penalties[token_count + 1];
    int rank = args.n_best - 1;
    if (!(score > finished_scores[rank])) return -1;
    for (; rank > 0 && finished_scores[rank - 1] < score; --rank)
      finished_scores[rank] = finished_scores[rank - 1];
    finished_scores[rank] = score;
    return rank;
  }

  // Repeats those insertions in one column. The columns from `token_count` on hold only EOS.
  CONMT_INLINE void insert_finished_ids(const int32_t* history, int32_t* finished) const {
    for (int i = 0; i < beam_size; ++i) {
      if (finished_ranks[i] < 0) continue;
      for (int rank = args.n_best - 1; rank > finished_ranks[i]; --rank)
        finished[rank * args.cache_length] = finished[(rank - 1) * args.cache_length];
      finished[finished_ranks[i] * args.cache_length] = history[i * args.cache_length];
    }
  }

  // Replaces each hypothesis's entry in `column` by its parent's.
  CONMT_INLINE void reorder_column(int32_t* column, int32_t* buffer) const {
    for (int i = 0; i < beam_size; ++i) buffer[i] = column[parents[i] * args.cache_length];
    for (int i = 0; i < beam_size; ++i) column[i * args.cache_length] = buffer[i];
  }

  CONMT_INLINE bool can_improve() const {
    const float worst_finished_score = finished_scores[args.n_best - 1];
    if (token_count + 1 >= max_length || (beam_size == 1 && worst_finished_score > -INFINITY))
      return false;
    const int64_t lookahead_length = get_min(max_length, token_count + 1 + args.config.lookahead);
    return new_scores[0] / args.config.length_penalties[lookahead_length] > worst_finished_score;
  }

  const BeamStep& args;
  const int64_t sentence, first;
  const int beam_size, position, token_count, max_length;
  float *const scores, *const finished_scores, *const new_scores;
  int32_t *const parents, *const taken_counts, *const finished_ranks;
};

}  // namespace conmt
