// The rows that a query or a key interacts with. Both sets of attention kernels mask by them.
#pragma once

#include "vector8.cuh"

namespace conmt {
namespace {

constexpr float kMaskedScore = -1e30f;  // finite, so that a fully masked row yields no NaN

struct Range {
  int begin, end;

  CONMT_DEVICE bool contains(int row) const { return begin <= row && row < end; }
};

// The rows of `paired_varlen` in the sequences of `varlen`'s rows `first` to `last`.
CONMT_DEVICE Range get_sequence_range(const VarlenMetadata& varlen,
                                      const VarlenMetadata& paired_varlen, int first, int last) {
  return {paired_varlen.cu_seqlens[varlen.sequence_ids[first]],
          paired_varlen.cu_seqlens[varlen.sequence_ids[last] + 1]};
}

// The keys that any of the `count` queries from `first` on attends to.
CONMT_DEVICE Range get_key_range(const Attention& args, int first, int count) {
  if (first >= args.query_count) return {0, 0};
  const int last = get_min(first + count, args.query_count) - 1;
  Range keys = get_sequence_range(args.query_varlen, args.key_varlen, first, last);
  if (args.causal) keys.end = get_min(keys.end, last + 1);
  return keys;
}

// The queries that attend to any of the `count` keys from `first` on.
CONMT_DEVICE Range get_query_range(const Attention& args, int first, int count) {
  if (first >= args.key_count) return {0, 0};
  const int last = get_min(first + count, args.key_count) - 1;
  Range queries = get_sequence_range(args.key_varlen, args.query_varlen, first, last);
  if (args.causal && queries.begin < first) queries.begin = first;
  return queries;
}

}  // namespace
}  // namespace conmt
