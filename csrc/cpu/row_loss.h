// Loss and logit gradients, a row at a time: one pass for the maxima, one for the exponentials,
// which stay in cache, and one for the gradients. Memory is read once. The JSD has one more pass
// over the cached values, since its mixture needs both sums of exponentials.
#pragma once

#include "../common/row_loss.h"
#include "runtime.h"
#include "simd.h"

namespace conmt {
namespace {

// Sums are blocked, so that their rounding error does not grow with vocab_size.
constexpr int64_t kSumBlock = 128 * kLanes;
// A gradient this large would be evicted from the cache before it is read.
constexpr size_t kUncachedBytes = 32 << 20;

// One model's logits in a row. In the general variant, they are read through a `LogitTransform`.
template <class T, bool kGeneral>
struct LogitRow {
  const T* raw;
  LogitTransform transform;
  // The first pass caches the transformed logits, unless a product with `raw` gives them. The other
  // passes then read `source` times `factor` in both cases, with no branch.
  float* cache = nullptr;
  const float* source = reinterpret_cast<const float*>(raw);
  float factor = transform.scale;

  bool needs_cache() const { return kGeneral && (transform.is_capped || sizeof(T) != 4); }

  void set_cache(float* scratch) {
    if (!needs_cache()) return;
    source = cache = scratch;
    factor = 1;
  }

  // The lanes past `count` hold 0.
  CONMT_INLINE Floats read_first(int64_t offset, int64_t count) const {
    if (!kGeneral || !cache) return read(offset, count);
    const Floats logits = transform.apply(load(raw + offset, count));
    store(cache + offset, logits);
    return logits;
  }

  // The lanes past `count` hold `fill_value`, which must be 0 or infinite.
  CONMT_INLINE Floats read(int64_t offset, int64_t count, float fill_value = 0) const {
    if (!kGeneral) return load(raw + offset, count, fill_value);
    return load(source + offset, count, fill_value) * factor;
  }

  // Converts the gradient of the transformed logits into that of the raw ones.
  CONMT_INLINE Floats backpropagate(Floats grad, int64_t offset) const {
    if (!kGeneral) return grad;
    if (!transform.is_capped) return grad * transform.scale;
    return grad * transform.compute_derivative(load(cache + offset));
  }
};

// A pass that is inlined tests its run-time flags by comparing floats again in every iteration.
#define CONMT_PASS __attribute__((noinline))

template <class Variant>
struct LossRow {
  using T = typename Variant::Element;
  static constexpr bool kHard = Variant::kHard, kSoft = Variant::kSoft, kMutual = Variant::kMutual,
                        kGeneral = Variant::kGeneral;
  using Logits = LogitRow<T, kGeneral>;

  const RowLoss& args;
  const int64_t vocab_size;
  const bool has_hard_exp, has_kl, has_reverse_kl, is_jsd;
  const float* const class_weight;
  Logits student, teacher;
  float *hard_exp, *student_exp, *teacher_exp, *student_ratio, *teacher_ratio;
  SoftmaxStats stats = {};

  static int64_t get_scratch_size(int64_t vocab_size) {
    const int row_count = kHard + 2 * kSoft + kGeneral * (1 + 3 * kSoft);
    return row_count * round_up(vocab_size, kLanes) + 2 * kLanes;
  }

  LossRow(const RowLoss& args, int64_t row, float* scratch)
      : args(args),
        vocab_size(args.vocab_size),
        has_hard_exp(args.has_hard_exponentials()),
        has_kl(args.objective.kl_weight != 0),
        has_reverse_kl(args.objective.reverse_kl_weight != 0),
        is_jsd(args.objective.jsd_weight != 0),
        class_weight(args.get_smoothing_weights()),
        student{static_cast<const T*>(args.student) + row * args.row_stride,
                {args.objective.logit_scale, args.objective.softcap}},
        teacher{
            kSoft ? static_cast<const T*>(args.teacher) + row * args.teacher_row_stride : nullptr,
            {args.objective.teacher_logit_scale, args.objective.teacher_softcap}} {
    const auto allocate_row = [&](bool is_needed) {
      float* const start = scratch;
      if (is_needed) scratch += round_up(vocab_size, kLanes);
      return start;
    };
    hard_exp = allocate_row(computes_hard_exp());  // else it is `student_exp`
    student_exp = allocate_row(kSoft);
    teacher_exp = allocate_row(kSoft);
    student.set_cache(allocate_row(student.needs_cache()));
    if (kSoft) teacher.set_cache(allocate_row(teacher.needs_cache()));
    student_ratio = allocate_row(computes_jsd());
    teacher_ratio = allocate_row(computes_jsd());
  }

  CONMT_INLINE bool computes_hard_exp() const { return kGeneral && kSoft ? has_hard_exp : kHard; }
  CONMT_INLINE bool computes_jsd() const { return kGeneral && kSoft && is_jsd; }

  static CONMT_INLINE Floats load_weights(const float* weights, int64_t offset, int64_t count) {
    return kGeneral && weights ? load(weights + offset, count) : splat(1);
  }

  // Four independent accumulators hide the latency of max and add.
  template <bool kSum>
  CONMT_PASS float find_max(const Logits logits, const float* weights, float* sum) const {
    Floats maxima[4], total[4] = {};
    for (Floats& value : maxima) value = splat(-INFINITY);
    int64_t index = 0;
    for (; index + 4 * kLanes <= vocab_size; index += 4 * kLanes) {
#pragma GCC unroll 4
      for (int chain = 0; chain < 4; ++chain) {
        const Floats values = logits.read_first(index + chain * kLanes, kLanes);
        maxima[chain] = get_max(values, maxima[chain]);
        if (kSum) total[chain] += values * load_weights(weights, index + chain * kLanes, kLanes);
      }
    }
    for_each_vector(index, vocab_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Floats values = logits.read_first(offset, count);
      maxima[0] = get_max(keep_first_lanes(values, count, -INFINITY), maxima[0]);
      if (kSum) total[0] += values * load_weights(weights, offset, count);
    });
    if (kSum) *sum = reduce_sum((total[0] + total[1]) + (total[2] + total[3]));
    return reduce_max(get_max(get_max(maxima[0], maxima[1]), get_max(maxima[2], maxima[3])));
  }

  void find_maxima() {
    stats.student.max = find_max<true>(student, class_weight, &stats.student.logit_sum);
    if (kSoft) stats.teacher.max = find_max<kMutual>(teacher, nullptr, &stats.teacher.logit_sum);
  }

  // This pass is compute-bound, so it also prefetches the next row, if asked.
  CONMT_PASS void compute_exponentials(bool prefetches_next_row) {
    // Local copies cannot alias the stores.
    const Logits s = student, t = teacher;
    const T* const next_student = s.raw + prefetches_next_row * args.row_stride;
    const T* const next_teacher = t.raw + kSoft * prefetches_next_row * args.teacher_row_stride;
    float *const hard_out = hard_exp, *const student_out = student_exp,
                 *const teacher_out = teacher_exp;
    const float student_max = stats.student.max, teacher_max = stats.teacher.max;
    const float soft_log2e = kLog2e / args.objective.temperature;
    const bool is_hard = computes_hard_exp();
    const bool sums_teacher_diffs = !kGeneral || has_kl;
    const bool sums_student_diffs = kGeneral ? has_reverse_kl : kMutual;
    Floats hard_sum = {}, student_sum = {}, teacher_sum = {}, student_diffs = {},
           teacher_diffs = {};
    for (int64_t begin = 0; begin < vocab_size; begin += kSumBlock) {
      Floats hard_block = {}, student_block = {}, teacher_block = {};
      Floats student_diff_block = {}, teacher_diff_block = {};
      const int64_t end = get_min(begin + kSumBlock, vocab_size);
      for_each_vector(begin, end, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
        __builtin_prefetch(next_student + offset, 0, 2);
        const Floats student_logit = s.read(offset, count, -INFINITY) - student_max;
        if (is_hard) {
          const Floats term = compute_exp2(student_logit * kLog2e);
          store(hard_out + offset, term);
          hard_block += term;
        }
        if (!kSoft) return;
        __builtin_prefetch(next_teacher + offset, 0, 2);
        const Floats teacher_logit = t.read(offset, count, -INFINITY) - teacher_max;
        const Floats student_term = compute_exp2(student_logit * soft_log2e);
        const Floats teacher_term = compute_exp2(teacher_logit * soft_log2e);
        store(student_out + offset, student_term);
        store(teacher_out + offset, teacher_term);
        student_block += student_term;
        teacher_block += teacher_term;
        const Floats logit_diff = teacher_logit - student_logit;
        if (sums_teacher_diffs)
          teacher_diff_block += teacher_term == 0.0f ? Floats{} : teacher_term * logit_diff;
        if (sums_student_diffs)
          student_diff_block -= student_term == 0.0f ? Floats{} : student_term * logit_diff;
      });
      hard_sum += hard_block;
      student_sum += student_block;
      teacher_sum += teacher_block;
      student_diffs += student_diff_block;
      teacher_diffs += teacher_diff_block;
    }
    stats.student.sum = reduce_sum(student_sum);
    stats.teacher.sum = reduce_sum(teacher_sum);
    stats.student.diff_sum = reduce_sum(student_diffs);
    stats.teacher.diff_sum = reduce_sum(teacher_diffs);
    stats.hard_sum = is_hard ? reduce_sum(hard_sum) : stats.student.sum;
  }

  // The logit differences need a second read of the logits, which the forward KL's student gradient
  // avoids.
  CONMT_INLINE Exponentials<Floats> load_exponentials(int64_t offset, int64_t count,
                                                      bool with_diffs) const {
    Exponentials<Floats> result = {};
    result.hard = load(hard_exp + offset);
    if (kSoft) result.student = load(student_exp + offset);
    if (kSoft) result.teacher = load(teacher_exp + offset);
    if (with_diffs) {
      result.set_diffs(student.read(offset, count) - stats.student.max,
                       teacher.read(offset, count) - stats.teacher.max);
    }
    return result;
  }

  void compute_mixture_ratios() {
    const LossRow row = *this;
    const MixtureRatios ratios(args, stats);
    const bool has_teacher_grad = args.teacher_grad;
    Floats student_sum = {}, teacher_sum = {};
    for (int64_t begin = 0; begin < vocab_size; begin += kSumBlock) {
      Floats student_block = {}, teacher_block = {};
      const int64_t end = get_min(begin + kSumBlock, vocab_size);
      for_each_vector(begin, end, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
        Exponentials<Floats> terms = row.load_exponentials(offset, count, true);
        ratios.apply(terms);
        store(row.student_ratio + offset, terms.student_diff);
        if (has_teacher_grad) store(row.teacher_ratio + offset, terms.teacher_diff);
        student_block += terms.student * terms.student_diff;
        teacher_block += terms.teacher * terms.teacher_diff;
      });
      student_sum += student_block;
      teacher_sum += teacher_block;
    }
    stats.student.diff_sum = reduce_sum(student_sum);
    stats.teacher.diff_sum = reduce_sum(teacher_sum);
  }

  CONMT_INLINE Exponentials<Floats> load_gradient_terms(int64_t offset, int64_t count,
                                                        bool with_diffs, bool with_teacher) const {
    Exponentials<Floats> terms = load_exponentials(offset, count, with_diffs && !computes_jsd());
    if (computes_jsd()) terms.student_diff = load(student_ratio + offset);
    if (computes_jsd() && with_teacher) terms.teacher_diff = load(teacher_ratio + offset);
    return terms;
  }

  CONMT_PASS void write_student_grad(T* grad, const RowGradient<Variant> factors) const {
    const bool with_diffs = kMutual && factors.is_used(factors.student.has_self_other);
    const auto compute_gradient = [=, *this](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Exponentials<Floats> terms =
          load_gradient_terms(offset, count, kMutual && with_diffs, false);
      const Floats weights = load_weights(class_weight, offset, count);
      return student.backpropagate(factors.compute_student_grad(terms, weights), offset);
    };
    if (grad != student.raw && args.row_count * vocab_size * sizeof(T) >= kUncachedBytes) {
      return store_nontemporal(grad, vocab_size, compute_gradient);
    }
    for_each_vector(0, vocab_size, [=](int64_t offset, int64_t count) INLINE_LAMBDA {
      store(grad + offset, compute_gradient(offset, count), count);
    });
  }

  // In one pass, since each gradient may overwrite logits that the other one needs.
  CONMT_PASS void write_both_grads(T* student_grad, T* teacher_grad,
                                   const RowGradient<Variant> factors) const {
    for_each_vector(0, vocab_size, [=, *this](int64_t offset, int64_t count) INLINE_LAMBDA {
      const Exponentials<Floats> terms = load_gradient_terms(offset, count, kSoft, true);
      if (student_grad) {
        const Floats weights = load_weights(class_weight, offset, count);
        const Floats grad = factors.compute_student_grad(terms, weights);
        store(student_grad + offset, student.backpropagate(grad, offset), count);
      }
      if (teacher_grad) {
        const Floats grad = factors.compute_teacher_grad(terms);
        store(teacher_grad + offset, teacher.backpropagate(grad, offset), count);
      }
    });
  }

  void write_grads(T* student_grad, T* teacher_grad, int64_t row, int64_t label) const {
    const RowGradient<Variant> factors(args, stats, row);
    const Exponentials<Floats> label_terms =
        load_gradient_terms(label < 0 ? 0 : label, 1, kSoft, teacher_grad);
    if (kSoft && teacher_grad) {
      write_both_grads(student_grad, teacher_grad, factors);
    } else {
      write_student_grad(student_grad, factors);
    }
    if (label >= 0 && student_grad) {
      const Floats weights = load_weights(class_weight, label, 1);
      const Floats grad =
          factors.compute_student_grad(label_terms, weights) - factors.student.label;
      store(student_grad + label, student.backpropagate(grad, label), 1);
    }
    if (label >= 0 && teacher_grad) {
      const Floats grad = factors.compute_teacher_grad(label_terms) - factors.teacher.label;
      store(teacher_grad + label, teacher.backpropagate(grad, label), 1);
    }
  }
};

template <class Variant>
void compute_row_losses(const RowLoss& args, int64_t begin, int64_t end) {
  using T = typename Variant::Element;
  const int64_t vocab_size = args.vocab_size;
  float* scratch = get_thread_scratch(LossRow<Variant>::get_scratch_size(vocab_size));
  for (int64_t index = begin; index < end; ++index) {
    const auto get_row = [&](void* grads, int64_t stride) {
      return grads ? static_cast<T*>(grads) + index * stride : nullptr;
    };
    T* const student_grad = get_row(args.student_grad, args.row_stride);
    T* const teacher_grad = get_row(args.teacher_grad, args.teacher_row_stride);
    if (!args.is_valid_row(index)) {
      if (args.terms) args.terms[index] = {};
      if (args.terms && args.softmax_stats) args.softmax_stats[index] = {};
      if (student_grad) memset(student_grad, 0, vocab_size * sizeof(T));
      if (teacher_grad) memset(teacher_grad, 0, vocab_size * sizeof(T));
      continue;
    }

    LossRow<Variant> row(args, index, scratch);
    if (args.terms || row.student.cache || row.teacher.cache) {
      row.find_maxima();
    } else {
      row.stats = args.softmax_stats[index];
    }
    row.compute_exponentials(index + 1 < end);
    if (row.computes_jsd()) row.compute_mixture_ratios();

    const int64_t label = args.has_nll_term() ? args.labels[index] : -1;
    if (args.terms) {
      const auto get_label_logit = [&](const auto& logits) {
        return label >= 0 && logits.raw ? logits.read(label, 1)[0] : 0;
      };
      args.terms[index] = compute_row_terms<Variant>(
          args, row.stats, index, get_label_logit(row.student), get_label_logit(row.teacher));
      if (args.softmax_stats) args.softmax_stats[index] = row.stats;
    }
    if (student_grad || teacher_grad) row.write_grads(student_grad, teacher_grad, index, label);
  }
}

void run_row_loss(const RowLoss& args) {
  for (int64_t row = 0; args.has_nll_term() && row < args.row_count; ++row) {
    if (args.is_valid_row(row) && uint64_t(args.labels[row]) >= uint64_t(args.vocab_size)) {
      throw_index_error("label", args.labels[row], args.vocab_size);
    }
  }
  parallel_for(args.row_count, 1 + 32768 / args.vocab_size, [&](int64_t begin, int64_t end) {
    dispatch_row_variant(
        args, [&](auto variant) { compute_row_losses<decltype(variant)>(args, begin, end); });
  });
}

}  // namespace
}  // namespace conmt
