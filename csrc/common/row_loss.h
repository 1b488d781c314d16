// The terms of one row's loss and their gradients, from the softmax statistics of its logits.
// backends/primitives.py defines the terms.
#pragma once

#include "logit_functions.h"

namespace conmt {

struct Objective {
  float nll_weight, teacher_nll_weight, kl_weight, reverse_kl_weight, smoothing, temperature;
  float jsd_weight, z_loss_weight, logit_scale, softcap, teacher_logit_scale, teacher_softcap;
};

// Statistics of the student's or the teacher's logits. Below, `self` is those logits and `other` is
// the other model's, each after its `LogitTransform` and minus its maximum.
struct LogitStats {
  float max;
  float sum;        // of exp(self / T)
  float diff_sum;   // of exp(self / T) * (self - other); for the JSD, see `Exponentials`
  float logit_sum;  // for smoothing; the student's is weighted by `class_weight`
};

struct SoftmaxStats {
  LogitStats student, teacher;
  float hard_sum;  // the student's `sum` at T = 1
};

struct RowTerms {
  float loss, valid_count, nll, teacher_nll, kl, reverse_kl;
};

struct RowLoss {
  const void *student, *teacher;
  const int64_t* labels;
  const bool* mask;
  const float *class_weight, *mean_class_weight;
  const float *scale, *divisor;
  RowTerms* terms;
  SoftmaxStats* softmax_stats;
  void *student_grad, *teacher_grad;
  Objective objective;
  int64_t row_count, vocab_size, row_stride, teacher_row_stride, scale_stride, ignore_index;
  Dtype dtype;

  CONMT_INLINE bool is_valid_row(int64_t row) const {
    return (!mask || mask[row]) && (!labels || labels[row] != ignore_index);
  }

  // A term of weight 0 is skipped, so that its infinities cannot become NaN.
  CONMT_INLINE bool has_nll_term() const {
    return labels && (objective.nll_weight != 0 || objective.teacher_nll_weight != 0);
  }

  // Whether the student's exponentials at T = 1 are needed, and are not those of a divergence.
  CONMT_INLINE bool has_hard_exponentials() const {
    return !teacher ||
           (objective.temperature != 1 && (has_nll_term() || objective.z_loss_weight != 0));
  }

  // The weights of the classes in the smoothing term, or null if they do not matter.
  CONMT_INLINE const float* get_smoothing_weights() const {
    return objective.smoothing > 0 ? class_weight : nullptr;
  }

  CONMT_INLINE float get_gradient_scale(int64_t row) const {
    return (scale ? scale[row * scale_stride] : 1) / (divisor ? fmaxf(*divisor, 1) : 1);
  }
};

// The compile-time configuration of a kernel.
template <class T, bool Hard, bool Soft, bool Mutual, bool General = false>
struct RowVariant {
  using Element = T;
  static constexpr bool kHard = Hard;      // the cross-entropy needs separate exponentials
  static constexpr bool kSoft = Soft;      // there is a teacher
  static constexpr bool kMutual = Mutual;  // teacher cross-entropy or reverse KL
  // Supports every option, and tests at run time which of the above it needs.
  static constexpr bool kGeneral = General;
};

// The other variants compute a reverse KL only at T = 1. Nor do they skip the forward KL's teacher
// gradient, which is infinite where the student's probability is 0.
CONMT_INLINE bool needs_general_variant(const RowLoss& args) {
  const Objective& objective = args.objective;
  return args.class_weight || objective.jsd_weight != 0 || objective.z_loss_weight != 0 ||
         objective.logit_scale != 1 || objective.teacher_logit_scale != 1 ||
         objective.softcap < INFINITY || objective.teacher_softcap < INFINITY ||
         (objective.reverse_kl_weight != 0 &&
          (objective.temperature != 1 || (objective.kl_weight == 0 && args.teacher_grad)));
}

// Calls body(RowVariant{}).
template <class Body>
void dispatch_row_variant(const RowLoss& args, Body body) {
  const Objective& objective = args.objective;
  dispatch_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (needs_general_variant(args)) {
      if (!args.teacher) return body(RowVariant<T, true, false, false, true>{});
      return body(RowVariant<T, true, true, true, true>{});
    }
    if (!args.teacher) return body(RowVariant<T, true, false, false>{});
    if (objective.teacher_nll_weight != 0 || objective.reverse_kl_weight != 0) {
      return body(RowVariant<T, false, true, true>{});
    }
    if (args.has_hard_exponentials()) return body(RowVariant<T, true, true, false>{});
    return body(RowVariant<T, false, true, false>{});
  });
}

CONMT_INLINE float compute_smoothed_nll(const RowLoss& args, const LogitStats& logit_stats,
                                        float sum, float label_logit) {
  const float smoothing = args.objective.smoothing;
  const float nll = logf(sum) + (1 - smoothing) * (logit_stats.max - label_logit);
  return smoothing > 0
             ? nll + smoothing * (logit_stats.max - logit_stats.logit_sum / args.vocab_size)
             : nll;
}

// The smoothed label distribution times `class_weight`, as its sum over all classes, and the part
// of that sum which is due to the label alone.
struct TargetWeights {
  float label, total;

  CONMT_INLINE TargetWeights(const RowLoss& args, int64_t row)
      : label((1 - args.objective.smoothing) * args.class_weight[args.labels[row]]),
        total(args.get_smoothing_weights()
                  ? label + args.objective.smoothing * *args.mean_class_weight
                  : label) {}
};

CONMT_INLINE float compute_weighted_nll(const RowLoss& args, const SoftmaxStats& stats,
                                        float label_logit, int64_t row) {
  const TargetWeights target(args, row);
  const float nll =
      target.total * logf(stats.hard_sum) + target.label * (stats.student.max - label_logit);
  if (!args.get_smoothing_weights()) return nll;
  return nll + args.objective.smoothing * (*args.mean_class_weight * stats.student.max -
                                           stats.student.logit_sum / args.vocab_size);
}

CONMT_INLINE float compute_logsumexp(const SoftmaxStats& stats) {
  return stats.student.max + logf(stats.hard_sum);
}

// KL(q || p).
CONMT_INLINE float compute_kl_divergence(const RowLoss& args, const LogitStats& q,
                                         const LogitStats& p) {
  return q.diff_sum / q.sum / args.objective.temperature + logf(p.sum / q.sum);
}

template <class Variant>
CONMT_INLINE RowTerms compute_row_terms(const RowLoss& args, const SoftmaxStats& stats, int64_t row,
                                        float student_label_logit, float teacher_label_logit) {
  const Objective& weights = args.objective;
  RowTerms terms = {};
  terms.valid_count = 1;
  if (args.labels && weights.nll_weight != 0) {
    terms.nll =
        Variant::kGeneral && args.class_weight
            ? compute_weighted_nll(args, stats, student_label_logit, row)
            : compute_smoothed_nll(args, stats.student, stats.hard_sum, student_label_logit);
  }
  if (args.labels && weights.teacher_nll_weight != 0) {
    terms.teacher_nll =
        compute_smoothed_nll(args, stats.teacher, stats.teacher.sum, teacher_label_logit);
  }
  if (args.teacher && weights.kl_weight != 0) {
    terms.kl = compute_kl_divergence(args, stats.teacher, stats.student);
  }
  if (args.teacher && weights.reverse_kl_weight != 0) {
    terms.reverse_kl = compute_kl_divergence(args, stats.student, stats.teacher);
  }
  terms.loss = weights.nll_weight * terms.nll + weights.teacher_nll_weight * terms.teacher_nll +
               weights.kl_weight * terms.kl + weights.reverse_kl_weight * terms.reverse_kl;
  if (Variant::kGeneral && Variant::kSoft && weights.jsd_weight != 0) {
    terms.loss +=
        weights.jsd_weight / 2 *
        (stats.student.diff_sum / stats.student.sum + stats.teacher.diff_sum / stats.teacher.sum);
  }
  if (Variant::kGeneral && weights.z_loss_weight != 0) {
    const float logsumexp = compute_logsumexp(stats);
    terms.loss += weights.z_loss_weight * logsumexp * logsumexp;
  }
  return terms;
}

// The factors that turn `Exponentials` into the student's or the teacher's logit gradient.
struct GradientFactors {
  // For the cross-entropy. `label` is subtracted from the gradient of the label's logit.
  float hard = 0, uniform = 0, label = 0;
  // For KL(other || self), and for KL(self || other) or the JSD.
  float self = 0, other = 0, diff = 0, mean_diff = 0;
  bool has_other_self = false, has_self_other = false;  // whether their weights are nonzero

  CONMT_INLINE void set_nll(const RowLoss& args, float weight, float sum) {
    hard = weight / sum;
    uniform = weight * args.objective.smoothing / args.vocab_size;
    label = weight * (1 - args.objective.smoothing);
  }

  CONMT_INLINE void set_kl_other_self(float weight, const LogitStats& logit_stats,
                                      const LogitStats& other_stats) {
    has_other_self = weight != 0;
    self = weight / logit_stats.sum;
    other = weight / other_stats.sum;
  }

  CONMT_INLINE void set_kl_self_other(float weight, const LogitStats& logit_stats) {
    has_self_other = weight != 0;
    diff = weight / logit_stats.sum;
    mean_diff = logit_stats.diff_sum / logit_stats.sum;
  }

  template <class V>
  CONMT_INLINE V compute_nll_grad(V hard_exp, V class_weight = V{} + 1.0f) const {
    return hard * hard_exp - uniform * class_weight;
  }

  template <class V>
  CONMT_INLINE V compute_kl_other_self_grad(V self_exp, V other_exp) const {
    return self * self_exp - other * other_exp;
  }

  template <class V>
  CONMT_INLINE V compute_kl_self_other_grad(V self_exp, V logit_diff) const {
    return self_exp == 0.0f ? V{} : diff * self_exp * (logit_diff - mean_diff);
  }
};

// The contribution of one token, or one vector of tokens, to SoftmaxStats.
template <class V>
struct Exponentials {
  V hard, student, teacher;
  // Each model's logit minus the other's, both minus their maxima. For the JSD: `LogRatios`.
  V student_diff, teacher_diff;

  CONMT_INLINE void set_diffs(V student_logit, V teacher_logit) {
    teacher_diff = teacher_logit - student_logit;
    student_diff = -teacher_diff;
  }
};

// Replaces the logit differences in `Exponentials` by the log ratios of the JSD.
struct MixtureRatios {
  float sum_ratio, log_sum_ratio, inverse_temperature;

  CONMT_INLINE MixtureRatios(const RowLoss& args, const SoftmaxStats& stats)
      : sum_ratio(stats.student.sum / stats.teacher.sum),
        log_sum_ratio(logf(sum_ratio)),
        inverse_temperature(1 / args.objective.temperature) {}

  template <class V>
  CONMT_INLINE void apply(Exponentials<V>& terms) const {
    const LogRatios<V> ratios =
        compute_mixture_log_ratios(terms.student, terms.teacher * sum_ratio,
                                   terms.teacher_diff * inverse_temperature + log_sum_ratio);
    terms.student_diff = terms.student == 0.0f ? V{} : ratios.student;
    terms.teacher_diff = terms.teacher == 0.0f ? V{} : ratios.teacher;
  }
};

// Its gradients are those of the logits after their `LogitTransform`.
template <class Variant>
struct RowGradient {
  static constexpr bool kGeneral = Variant::kGeneral;
  GradientFactors student, teacher;

  CONMT_INLINE RowGradient(const RowLoss& args, const SoftmaxStats& stats, int64_t row) {
    const Objective& weights = args.objective;
    const float scale = args.get_gradient_scale(row);
    const float soft_scale = kGeneral ? scale / weights.temperature : scale;
    if (args.labels) student.set_nll(args, scale * weights.nll_weight, stats.hard_sum);
    if (Variant::kSoft) {
      const float weight = scale * weights.kl_weight / weights.temperature;
      student.set_kl_other_self(weight, stats.student, stats.teacher);
      teacher.set_kl_self_other(weight / weights.temperature, stats.teacher);
    }
    if (Variant::kMutual) {
      if (args.labels) teacher.set_nll(args, scale * weights.teacher_nll_weight, stats.teacher.sum);
      const float weight = soft_scale * weights.reverse_kl_weight;
      teacher.set_kl_other_self(weight, stats.teacher, stats.student);
      student.set_kl_self_other(kGeneral ? weight / weights.temperature : weight, stats.student);
    }
    if (!kGeneral) return;
    if (Variant::kSoft && weights.jsd_weight != 0) {
      student.set_kl_self_other(soft_scale * weights.jsd_weight / 2, stats.student);
      teacher.set_kl_self_other(soft_scale * weights.jsd_weight / 2, stats.teacher);
    }
    if (args.class_weight && args.has_nll_term()) {
      const TargetWeights target(args, row);
      student.hard *= target.total;
      student.label = scale * weights.nll_weight * target.label;
    }
    if (weights.z_loss_weight != 0) {
      student.hard += 2 * scale * weights.z_loss_weight * compute_logsumexp(stats) / stats.hard_sum;
    }
  }

  // The general variant skips a term of weight 0, so that its infinities cannot become NaN.
  static CONMT_INLINE bool is_used(bool has_weight) { return !kGeneral || has_weight; }

  template <class V>
  CONMT_INLINE V compute_student_grad(const Exponentials<V>& terms, V class_weight) const {
    V grad = student.compute_nll_grad(terms.hard, class_weight);
    if (Variant::kSoft && is_used(student.has_other_self))
      grad += student.compute_kl_other_self_grad(terms.student, terms.teacher);
    if (Variant::kMutual && is_used(student.has_self_other))
      grad += student.compute_kl_self_other_grad(terms.student, terms.student_diff);
    return grad;
  }

  template <class V>
  CONMT_INLINE V compute_teacher_grad(const Exponentials<V>& terms) const {
    const V grad = is_used(teacher.has_self_other)
                       ? teacher.compute_kl_self_other_grad(terms.teacher, terms.teacher_diff)
                       : V{};
    if (!Variant::kMutual) return grad;
    return grad + teacher.compute_nll_grad(terms.teacher) +
           teacher.compute_kl_other_self_grad(terms.teacher, terms.student);
  }
};

}  // namespace conmt
