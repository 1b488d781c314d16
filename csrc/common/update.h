// The arithmetic of SGD and of AdamW, over a table of flat buffers.
#pragma once

#include "types.h"

namespace conmt {

constexpr int64_t kUpdateChunk = 8192;  // elements in one unit of work
constexpr int kNormBlocks = 1024;       // partial sums of a GPU's gradient norm

struct Buffer {
  char* data;  // null: absent
  int64_t dtype;
};

// One row of the table that backends/segments.py builds. Even an empty one has a chunk.
struct Segment {
  int64_t size, first_chunk;
  Buffer param, grad, out, low_precision, first_moment, second_moment, step;
  Buffer compensation;  // what rounding `param` to its dtype has lost
};

struct Update {
  const Segment* segments;
  const float* lr;
  const float *grad_scale, *found_inf;
  float *norm, *workspace;
  int64_t segment_count, chunk_count;
  double beta1, beta2;
  float eps, weight_decay, max_norm;
  bool adam, zero_grads, has_second_moment, has_low_precision, has_compensation;
};

CONMT_INLINE int64_t find_segment(const Update& args, int64_t chunk) {
  int64_t low = 0, high = args.segment_count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (args.segments[middle].first_chunk <= chunk ? low : high) = middle;
  }
  return low;
}

CONMT_INLINE float* get_step_pointer(const Segment& segment) {
  return reinterpret_cast<float*>(segment.step.data);
}

CONMT_INLINE float get_inverse_grad_scale(const Update& args) {
  return args.grad_scale ? 1 / *args.grad_scale : 1;
}

// The constants that all elements of one update share.
struct UpdateRule {
  bool skip;
  float lr, grad_factor, eps, decay, beta1, beta2, one_minus_beta1, one_minus_beta2;
  float step_size = 0, sqrt_correction = 0;

  CONMT_INLINE UpdateRule(const Update& args, float norm)
      : skip(!(norm < INFINITY) || (args.found_inf && *args.found_inf != 0)),
        lr(*args.lr),
        grad_factor(get_inverse_grad_scale(args) * fminf(1, args.max_norm / (norm + 1e-6f))),
        eps(args.eps),
        decay(1 - lr * args.weight_decay),
        beta1(args.beta1),
        beta2(args.beta2),
        one_minus_beta1(1 - args.beta1),
        one_minus_beta2(1 - args.beta2) {}

  // Adam's bias corrections. expm1 keeps 1 - beta^step exact when beta is near 1.
  CONMT_INLINE void set_step(float step) {
    step_size = lr / -expm1f(step * log1pf(-one_minus_beta1));
    sqrt_correction = 1 / sqrtf(-expm1f(step * log1pf(-one_minus_beta2)));
  }

// Updates one vector of elements. `Access` loads it from a Buffer, stores it, and has
// `compute_sqrt` and `compute_rounding_error`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <bool kCompensated, class Access>
  CONMT_INLINE void apply(const Update& args, const Segment& segment, Access access) const {
    auto param = access.load(segment.param);
    if (!skip) {
      const auto grad = access.load(segment.grad);
      if (kCompensated) param = param + access.load(segment.compensation);
      if (args.adam) {
        // A GPU stalls at the first use of a load, so all loads come before any arithmetic.
        auto first_moment = access.load(segment.first_moment);
        auto second_moment = access.load(segment.second_moment);
        const auto direction = grad * grad_factor;
        first_moment = first_moment * beta1 + direction * one_minus_beta1;
        second_moment = second_moment * beta2 + direction * direction * one_minus_beta2;
        access.store(segment.first_moment, first_moment);
        access.store(segment.second_moment, second_moment);
        param = param * decay - first_moment * step_size /
                                    (access.compute_sqrt(second_moment) * sqrt_correction + eps);
      } else {
        auto direction = grad * grad_factor;
        if (args.has_second_moment) {
          direction = direction / (access.compute_sqrt(access.load(segment.second_moment)) + eps);
        }
        param = param * decay - direction * lr;
      }
      if (kCompensated)
        access.store(segment.compensation, access.compute_rounding_error(segment.out, param));
    }
    access.store(segment.out, param);
    if (args.has_low_precision) access.store(segment.low_precision, param);
    if (args.zero_grads) access.store(segment.grad, decltype(param){});
  }
};

}  // namespace conmt
