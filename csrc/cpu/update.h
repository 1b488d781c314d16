// The inner update and AdamW: one pass for the gradient's norm, one for the rest.
#pragma once

#include "../common/update.h"
#include "runtime.h"
#include "simd.h"

namespace conmt {
namespace {

// `count` elements from `index` on, in buffers of any element type.
struct VectorAccess {
  int64_t index, count;

  CONMT_INLINE Floats load(Buffer buffer) const {
    return dispatch_dtype(buffer.dtype, [&](auto element) INLINE_LAMBDA {
      return conmt::load(reinterpret_cast<decltype(element)*>(buffer.data) + index, count);
    });
  }

  CONMT_INLINE void store(Buffer buffer, Floats values) const {
    dispatch_dtype(buffer.dtype, [&](auto element) INLINE_LAMBDA {
      conmt::store(reinterpret_cast<decltype(element)*>(buffer.data) + index, values, count);
    });
  }

  // Returns what storing `values` in `buffer` loses, or 0 where a value is infinite.
  CONMT_INLINE Floats compute_rounding_error(Buffer buffer, Floats values) const {
    const Floats rounded = dispatch_dtype(buffer.dtype, [&](auto element) INLINE_LAMBDA {
      decltype(element) staged[kLanes];
      conmt::store(staged, values);
      return conmt::load(staged);
    });
    return values == rounded ? Floats{} : values - rounded;
  }

  CONMT_INLINE Floats compute_sqrt(Floats values) const { return compute_vector_sqrt(values); }
};

// Calls body(chunk, segment, first element, end) for every chunk, on all threads.
template <class Body>
void for_each_chunk(const Update& args, Body body) {
  parallel_for(args.chunk_count, 4, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const Segment segment = args.segments[find_segment(args, chunk)];
      const int64_t begin = (chunk - segment.first_chunk) * kUpdateChunk;
      body(chunk, segment, begin, get_min(begin + kUpdateChunk, segment.size));
    }
  });
}

// Chunks are summed in order, so the result does not depend on the number of threads.
float compute_gradient_norm(const Update& args) {
  float* squares = get_thread_scratch(args.chunk_count);
  const float inverse_scale = get_inverse_grad_scale(args);
  for_each_chunk(args, [&](int64_t chunk, const Segment& segment, int64_t begin, int64_t end) {
    Floats sum = {}, other = {};  // two alternating sums hide the latency of the addition
    for_each_vector(begin, end, [&](int64_t index, int64_t count) INLINE_LAMBDA {
      const Floats grad = VectorAccess{index, count}.load(segment.grad) * inverse_scale;
      const Floats next = sum + grad * grad;
      sum = other, other = next;
    });
    squares[chunk] = reduce_sum(sum + other);
  });
  double total = 0;
  for (int64_t chunk = 0; chunk < args.chunk_count; ++chunk) total += squares[chunk];
  return sqrt(total);
}

template <bool kCompensated>
void apply_update(const Update& args) {
  if (args.norm) *args.norm = compute_gradient_norm(args);
  const UpdateRule shared_rule(args, args.norm ? *args.norm : 0);
  if (args.adam && !shared_rule.skip) {
    for (int64_t index = 0; index < args.segment_count; ++index)
      *get_step_pointer(args.segments[index]) += 1;
  }
  for_each_chunk(args, [&](int64_t, const Segment& segment, int64_t begin, int64_t end) {
    const Update local_args = args;  // local copies cannot alias the stores
    UpdateRule rule = shared_rule;
    if (args.adam) rule.set_step(*get_step_pointer(segment));
    for_each_vector(begin, end, [&](int64_t index, int64_t count) INLINE_LAMBDA {
      rule.apply<kCompensated>(local_args, segment, VectorAccess{index, count});
    });
  });
}

void run_update(const Update& args) {
  args.has_compensation ? apply_update<true>(args) : apply_update<false>(args);
}

}  // namespace
}  // namespace conmt
