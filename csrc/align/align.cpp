#include "align.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "../cpu/runtime.h"

namespace conmt {
namespace {

// Word types differ in frequency by orders of magnitude, so they are scheduled dynamically.
// `make_worker` runs once per thread, and returns the function that processes one type.
template <class MakeWorker>
void for_each_type(int64_t type_count, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  parallel_for(type_count, 64, [&](int64_t, int64_t) {
    auto worker = make_worker();
    for (int64_t type; (type = next++) < type_count;) worker(type);
  });
}

struct RowView {
  const int32_t *first, *last;
  RowView(const CsrRows& rows, int64_t row)
      : first(rows.values + rows.offsets[row]), last(rows.values + rows.offsets[row + 1]) {}
  const int32_t* begin() const { return first; }
  const int32_t* end() const { return last; }
  int64_t size() const { return last - first; }
  int32_t operator[](int64_t index) const { return first[index]; }
};

// One thread's E step. The current type's row of the table is scattered into dense arrays.
class Expectation {
 public:
  Expectation(const Bitext& bitext, const CsrRows& cooccurrences, const ExpectationArgs& args)
      : bitext(bitext),
        cooccurrences(cooccurrences),
        args(args),
        probability(bitext.given_type_count + 1),
        link_counts(probability.size()) {}

  void operator()(int64_t type) {
    const int64_t begin = cooccurrences.offsets[type], end = cooccurrences.offsets[type + 1];
    for (int64_t entry = begin; entry < end; ++entry) {
      probability[cooccurrences.values[entry]] = args.probabilities[entry];
      link_counts[cooccurrences.values[entry]] = 0;
    }
    std::fill_n(args.distances + 3 * type, 3, 0.0);
    for (const int32_t sentence : RowView(bitext.occurrences, type)) {
      const RowView emitted(bitext.emitted, sentence);
      for (int64_t position = 0; position < emitted.size(); ++position) {
        if (emitted[position] != type) continue;
        const float relative_position = (position + 0.5f) / emitted.size();
        args.links[bitext.emitted.offsets[sentence] + position] = accumulate_posterior(
            RowView(bitext.given, sentence), relative_position, args.distances + 3 * type);
      }
    }
    for (int64_t entry = begin; entry < end; ++entry)
      args.counts[entry] = link_counts[cooccurrences.values[entry]];
  }

 private:
  // Accumulates one emitted token's posterior over the given words, and returns the index of the
  // most probable one, or -1 for the null word. `relative_position` is in (0, 1).
  int32_t accumulate_posterior(const RowView given, float relative_position, double* distances) {
    if (given.size() == 0) return -1;
    weights.resize(given.size());
    const float step = 1.0f / given.size();
    float prior_sum = 0, prior_distance = 0, prior_square = 0, sum = 0, observed_distance = 0;
    for (int64_t index = 0; index < given.size(); ++index) {
      const float distance = std::fabs((index + 0.5f) * step - relative_position);
      const float prior = std::exp(-args.tension * distance);
      prior_sum += prior, prior_distance += prior * distance,
          prior_square += prior * distance * distance;
      weights[index] = prior * probability[given[index]];
      sum += weights[index], observed_distance += weights[index] * distance;
    }
    const float null_weight = probability[bitext.given_type_count] * prior_sum *
                              args.null_probability / (1 - args.null_probability);
    const float normalizer = 1 / (sum + null_weight);
    link_counts[bitext.given_type_count] += null_weight * normalizer;
    for (int64_t index = 0; index < given.size(); ++index)
      link_counts[given[index]] += weights[index] * normalizer;

    const float link_probability = sum * normalizer, mean = prior_distance / prior_sum;
    distances[0] += observed_distance * normalizer;
    distances[1] += link_probability * mean;
    distances[2] += link_probability * (prior_square / prior_sum - mean * mean);
    const auto best = std::max_element(weights.begin(), weights.end());
    return *best > null_weight ? best - weights.begin() : -1;
  }

  const Bitext& bitext;
  const CsrRows& cooccurrences;
  const ExpectationArgs& args;
  std::vector<float> probability, weights;
  std::vector<double> link_counts;
};

}  // namespace

void list_cooccurrences(const Bitext& bitext, int64_t* sizes, const int64_t* offsets,
                        int32_t* cooccurrences) {
  for_each_type(bitext.occurrences.row_count, [&] {
    return [&, last_seen_type =
                   std::vector<int32_t>(bitext.given_type_count, -1)](int64_t type) mutable {
      int64_t entry_count = 0;
      const auto add = [&](int32_t word) {
        if (cooccurrences) cooccurrences[offsets[type] + entry_count] = word;
        ++entry_count;
      };
      add(bitext.given_type_count);
      for (const int32_t sentence : RowView(bitext.occurrences, type)) {
        for (const int32_t word : RowView(bitext.given, sentence)) {
          if (last_seen_type[word] != type) last_seen_type[word] = type, add(word);
        }
      }
      if (!cooccurrences) sizes[type] = entry_count;
    };
  });
}

void run_expectation_step(const Bitext& bitext, const CsrRows& cooccurrences,
                          const ExpectationArgs& args) {
  for_each_type(cooccurrences.row_count, [&] { return Expectation(bitext, cooccurrences, args); });
}

void find_top_pivot_paraphrases(const CsrRows& first, const float* first_weights,
                                const CsrRows& second, const float* second_weights, int64_t top_k,
                                int32_t* top_ids) {
  for_each_type(first.row_count, [&] {
    return [&, score = std::vector<float>(first.row_count),
            candidates = std::vector<int32_t>()](int64_t word) mutable {
      for (int64_t left = first.offsets[word]; left < first.offsets[word + 1]; ++left) {
        const int32_t pivot = first.values[left];
        for (int64_t right = second.offsets[pivot]; right < second.offsets[pivot + 1]; ++right) {
          const int32_t other = second.values[right];
          const float product = first_weights[left] * second_weights[right];
          if (other == word || product == 0) continue;
          if (score[other] == 0) candidates.push_back(other);
          score[other] += product;
        }
      }
      const auto top_end = candidates.begin() + std::min<int64_t>(top_k, candidates.size());
      std::partial_sort(candidates.begin(), top_end, candidates.end(), [&](int32_t a, int32_t b) {
        return score[a] != score[b] ? score[a] > score[b] : a < b;
      });
      int32_t* row = top_ids + word * top_k;
      std::fill(std::copy(candidates.begin(), top_end, row), row + top_k, -1);
      for (const int32_t other : candidates) score[other] = 0;
      candidates.clear();
    };
  });
}

}  // namespace conmt
