// Hot loops of a word aligner: IBM model 2 with a prior that favours the diagonal (Dyer, Chahuneau
// and Smith 2013). Each "emitted" word comes from one "given" word of the other side, or from the
// null word. The loops iterate over word types, so they need no hash table and no atomics, and
// their results do not depend on the number of threads.
#pragma once

#include <stdint.h>

namespace conmt {

// Variable-length rows in CSR format: row r is values[offsets[r] .. offsets[r + 1]).
struct CsrRows {
  const int64_t* offsets;
  const int32_t* values;
  int64_t row_count;
};

struct Bitext {
  CsrRows given, emitted;    // sentences of word ids
  CsrRows occurrences;       // for each emitted word type, the sentences that contain it, once each
  int64_t given_type_count;  // also the id of the null word
};

// Lists, for each emitted type, the null word and the given types that share a sentence with it. If
// `cooccurrences` is null, writes their counts to `sizes`; otherwise fills the rows at `offsets`.
void list_cooccurrences(const Bitext& bitext, int64_t* sizes, const int64_t* offsets,
                        int32_t* cooccurrences);

struct ExpectationArgs {
  const float* probabilities;  // p(emitted | given), one per co-occurrence
  float* counts;               // expected link counts, one per co-occurrence
  // [emitted types, 3]: distance from the diagonal as observed, as the prior expects it, and its
  // variance under the prior
  double* distances;
  int32_t* links;  // for each emitted token, its most probable source position; -1 for null
  float tension, null_probability;
};

void run_expectation_step(const Bitext& bitext, const CsrRows& cooccurrences,
                          const ExpectationArgs& args);

// For each row w of `first`, finds the `top_k` columns w' != w with the highest sum over e of
// first[w, e] * second[e, w'], in descending order, padded with -1.
void find_top_pivot_paraphrases(const CsrRows& first, const float* first_weights,
                                const CsrRows& second, const float* second_weights, int64_t top_k,
                                int32_t* top_ids);

}  // namespace conmt
