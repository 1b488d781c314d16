// Elementwise functions of logits, without branches on their values. V is float or a vector of
// them.
#pragma once

#include "types.h"

namespace conmt {

template <class V>
CONMT_INLINE V divide(V numerator, V denominator) {
#ifdef __CUDA_ARCH__
  return __fdividef(numerator, denominator);
#else
  return numerator / denominator;
#endif
}

constexpr float kTanhLimit = 9;  // in fp32, its tanh is 1

// For |x| <= kTanhLimit. A minimax rational function, with a relative error below 4e-7.
template <class V>
CONMT_INLINE V compute_tanh(V x) {
  const V square = x * x;
  V numerator = square * 1.341982213e-8f + 2.066126267e-5f;
  numerator = numerator * square + 3.498996080e-3f;
  numerator = numerator * square + 1.338398027e-1f;
  V denominator = square * 7.804729445e-7f + 3.291038380e-4f;
  denominator = denominator * square + 2.589020638e-2f;
  denominator = denominator * square + 4.671730176e-1f;
  return divide(x * (numerator * square + 1.0f), denominator * square + 1.0f);
}

// Maps a raw logit z to softcap * tanh(scale * z / softcap), or to scale * z if softcap is inf.
struct LogitTransform {
  bool is_capped;
  float scale, softcap, tanh_factor, curvature, max_raw_logit;

  CONMT_INLINE LogitTransform(float scale, float softcap)
      : is_capped(softcap < INFINITY),
        scale(scale),
        softcap(softcap),
        tanh_factor(scale / softcap),
        curvature(tanh_factor / softcap),
        max_raw_logit(divide(kTanhLimit, tanh_factor)) {}

  template <class V>
  CONMT_INLINE V apply(V raw_logit) const {
    if (!is_capped) return raw_logit * scale;
    // On x86 each line is one instruction, which keeps NaN.
    const V high = max_raw_logit - V{}, low = -high;
    raw_logit = high < raw_logit ? high : raw_logit;
    raw_logit = low > raw_logit ? low : raw_logit;
    return softcap * compute_tanh(raw_logit * tanh_factor);
  }

  // `logit` is the result of `apply`.
  template <class V>
  CONMT_INLINE V compute_derivative(V logit) const {
    return is_capped ? scale - curvature * logit * logit : V{} + scale;
  }
};

template <class V>
struct LogRatios {
  V student, teacher;
};

// Returns log(p / m) and log(q / m), where m = (p + q) / 2, from `log_ratio` = log(q / p). The
// student's probability p and the teacher's q may share any factor.
template <class V>
CONMT_INLINE LogRatios<V> compute_mixture_log_ratios(V p, V q, V log_ratio) {
  const V low = p < q ? p : q, high = p > q ? p : q;
  // log(high / m) = 2 * atanh(x), with x in [0, 1 / 3].
  const V x = divide(high - low, 3.0f * high + low + 1e-30f);
  const V square = x * x;
  V series = square * 2.801199692e-1f + 2.800180342e-1f;
  series = series * square + 4.002152734e-1f;
  series = series * square + 6.666641628e-1f;
  const V high_ratio = x * (series * square + 2.0f);
  return {high_ratio - (log_ratio > V{} ? log_ratio : V{}),
          high_ratio + (log_ratio < V{} ? log_ratio : V{})};
}

}  // namespace conmt
