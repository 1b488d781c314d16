// An update of a whole model in two launches. The first writes partial sums of the squared gradient
// and Adam's next step counts; every block of the second reduces those sums independently.
#pragma once

#include "../common/update.h"
#include "block.cuh"

namespace conmt {
namespace {

constexpr int kUpdateThreads = 256;

// N elements from `index` on, in buffers of any element type.
template <int N>
struct ThreadAccess {
  int64_t index;

  CONMT_DEVICE Values<N> load(Buffer buffer) const {
    return dispatch_dtype(buffer.dtype, [&](auto element) {
      return load_values<N>(reinterpret_cast<decltype(element)*>(buffer.data) + index);
    });
  }

  CONMT_DEVICE void store(Buffer buffer, Values<N> values) const {
    dispatch_dtype(buffer.dtype, [&](auto element) {
      using T = decltype(element);
      T* const to = reinterpret_cast<T*>(buffer.data) + index;
      if constexpr (N * sizeof(T) == 16) {
        store_16_bytes(check_alignment(reinterpret_cast<Packet<T, N>*>(to)),
                       narrow_packet<T>(values).words);
      } else {
        store_values(to, values);
      }
    });
  }

  // Returns what storing `values` in `buffer` loses, or 0 where a value is infinite.
  CONMT_DEVICE Values<N> compute_rounding_error(Buffer buffer, Values<N> values) const {
    const Values<N> rounded = dispatch_dtype(buffer.dtype, [&](auto element) {
      return widen_packet(narrow_packet<decltype(element)>(values));
    });
#pragma unroll
    for (int i = 0; i < N; ++i)
      values.data[i] = values.data[i] == rounded.data[i] ? 0 : values.data[i] - rounded.data[i];
    return values;
  }

  CONMT_DEVICE Values<N> compute_sqrt(Values<N> values) const {
#pragma unroll
    for (float& value : values.data) value = sqrtf(value);
    return values;
  }
};

CONMT_DEVICE uintptr_t get_misalignment(Buffer buffer) {
  return uintptr_t(buffer.data) % (buffer.dtype == kFloat32 ? 16 : 8);
}

// Distributes a chunk over the block's threads, four elements at a time if all buffers are aligned.
template <class Body>
CONMT_DEVICE void for_each_access(const Segment& segment, int64_t chunk, Body body) {
  const int64_t begin = (chunk - segment.first_chunk) * kUpdateChunk;
  const int size = get_min(kUpdateChunk, segment.size - begin);
  const bool is_misaligned =
      get_misalignment(segment.param) | get_misalignment(segment.grad) |
      get_misalignment(segment.out) | get_misalignment(segment.low_precision) |
      get_misalignment(segment.first_moment) | get_misalignment(segment.second_moment) |
      get_misalignment(segment.compensation);
  const int vectorized_size = is_misaligned ? 0 : size / 4 * 4;
  for (int offset = 4 * threadIdx.x; offset < vectorized_size; offset += 4 * kUpdateThreads)
    body(ThreadAccess<4>{begin + offset});
  for (int offset = vectorized_size + threadIdx.x; offset < size; offset += kUpdateThreads)
    body(ThreadAccess<1>{begin + offset});
}

CONMT_DEVICE float reduce_block_sum(float value) {
  return reduce_block(value, 0.0f, [](float a, float b) { return a + b; });
}

__global__ void __launch_bounds__(kUpdateThreads)
    prepare_kernel(const Update args, float* squares, float* next_steps) {
  const int64_t thread = blockIdx.x * kUpdateThreads + threadIdx.x;
  for (int64_t index = thread; args.adam && index < args.segment_count;
       index += gridDim.x * kUpdateThreads) {
    next_steps[index] = *get_step_pointer(args.segments[index]) + 1;
  }
  if (!args.norm) return;
  const float inverse_scale = get_inverse_grad_scale(args);
  float sum = 0;
  for (int64_t chunk = blockIdx.x; chunk < args.chunk_count; chunk += gridDim.x) {
    const Segment segment = args.segments[find_segment(args, chunk)];
    float chunk_sum = 0;
    for_each_access(segment, chunk, [&](auto access) {
      for (const float grad : (access.load(segment.grad) * inverse_scale).data)
        chunk_sum += grad * grad;
    });
    sum += chunk_sum;
  }
  sum = reduce_block_sum(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

template <bool kCompensated>
__global__ void __launch_bounds__(kUpdateThreads, 3)
    step_kernel(const Update args, const float* squares, int partial_sum_count,
                const float* next_steps) {
  float norm = 0;
  if (args.norm) {
    for (int index = threadIdx.x; index < partial_sum_count; index += kUpdateThreads)
      norm += squares[index];
    norm = sqrtf(reduce_block_sum(norm));
    if (blockIdx.x == 0 && threadIdx.x == 0) *args.norm = norm;
  }
  UpdateRule rule(args, norm);
  for (int64_t chunk = blockIdx.x; chunk < args.chunk_count; chunk += gridDim.x) {
    const int64_t index = find_segment(args, chunk);
    const Segment segment = args.segments[index];
    if (args.adam && !rule.skip) {
      rule.set_step(next_steps[index]);
      if (chunk == segment.first_chunk && threadIdx.x == 0)
        *get_step_pointer(segment) = next_steps[index];
    }
    for_each_access(segment, chunk,
                    [&](auto access) { rule.apply<kCompensated>(args, segment, access); });
  }
}

void launch_update(const Update& args, Stream stream) {
  float* squares = args.workspace;
  float* next_steps = args.workspace + kNormBlocks;
  const int prepare_block_count = args.norm ? get_min(args.chunk_count, kNormBlocks) : 1;
  launch(prepare_kernel, {prepare_block_count, kUpdateThreads}, stream, args, squares, next_steps);
  launch(args.has_compensation ? step_kernel<true> : step_kernel<false>,
         {get_min(args.chunk_count, 4 * kNormBlocks), kUpdateThreads}, stream, args, squares,
         prepare_block_count, next_steps);
}

}  // namespace
}  // namespace conmt
