// Attention of the current position over a cache. A warp processes one head of one hypothesis. It
// is split into thread groups, each on different positions, with one vector of the head per thread.
#pragma once

#include "../common/decoding.h"
#include "partial_sums.cuh"

namespace conmt {
namespace {

// A softmax-weighted sum of values, over the positions processed so far.
struct OnlineSoftmaxAccumulator {
  float running_max, sum;  // the maximum is of score * log2(e)
  Vector8 values;

  CONMT_DEVICE OnlineSoftmaxAccumulator merge(const OnlineSoftmaxAccumulator& other) const {
    // Both may be empty.
    const float new_max = fmaxf(fmaxf(running_max, other.running_max), -1e30f);
    const float rescale = fast_exp2(running_max - new_max),
                other_rescale = fast_exp2(other.running_max - new_max);
    return {new_max, sum * rescale + other.sum * other_rescale,
            values * rescale + other.values * other_rescale};
  }
};

template <class T>
__global__ void __launch_bounds__(kLayerThreads, 2)
    cached_attention_kernel(const CachedAttention args, const int group_size) {
  const int head_count = args.head_count, head_dim = args.head_dim,
            hidden_size = head_count * head_dim;
  const int warp = blockIdx.x * (kLayerThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int hypothesis = warp / head_count, head = warp % head_count;
  if (hypothesis >= args.hypothesis_count) return;
  const int group = lane / group_size, thread_column = lane % group_size * kVecSize;
  const int current_position = args.positions[hypothesis];
  const int32_t* slots = args.slots + hypothesis * args.cache_length;
  const T* query = static_cast<const T*>(args.query_key_value) +
                   int64_t(hypothesis) * 3 * hidden_size + head * head_dim;
  T* cache = static_cast<T*>(args.cache) + head * head_dim;

  for (int column = lane * kVecSize; column < head_dim; column += 32 * kVecSize) {
    T* cache_row = cache + int64_t(slots[current_position]) * 2 * hidden_size + column;
    store_packet(cache_row, load_packet<kVecSize>(query + hidden_size + column));
    store_packet(cache_row + hidden_size, load_packet<kVecSize>(query + 2 * hidden_size + column));
  }

  // These loops over columns iterate more than once only if head_dim > 256.
  for (int first_column = 0; first_column < head_dim; first_column += group_size * kVecSize) {
    const ColumnSlice out_columns = {first_column + thread_column, head_dim};
    OnlineSoftmaxAccumulator accumulator = {-INFINITY, 0, {}};
    for (int first = 0; first <= current_position; first += 32 / group_size) {
      const int position = first + group;
      // The current key comes from the input, so no thread waits for the stores above.
      const T* key = position < current_position
                         ? cache + int64_t(slots[position]) * 2 * hidden_size
                         : query + hidden_size;
      const Vector8 value = out_columns.load<T>(key + hidden_size);
      float dot = 0;
      for (int column = thread_column; column < head_dim; column += group_size * kVecSize)
        dot += sum_elements(load_values<kVecSize>(query + column) *
                            load_values<kVecSize>(key + column));
      for (int mask = group_size / 2; mask > 0; mask /= 2) dot += shuffle_xor(dot, mask);
      if (position <= current_position) {
        const float score =
            (dot + args.get_bias(head, current_position - position)) * args.scale * kLog2e;
        accumulator = accumulator.merge({score, 1, value});
      }
    }
    for (int mask = 16; mask >= group_size; mask /= 2)
      accumulator = accumulator.merge(shuffle_xor(accumulator, mask));
    if (group == 0)
      out_columns.store<T>(args.out, int64_t(hypothesis) * hidden_size + head * head_dim,
                           accumulator.values / accumulator.sum);
  }
}

void launch_cached_attention(const CachedAttention& args, Stream stream) {
  int group_size = 1;
  while (group_size < 32 && group_size * kVecSize < args.head_dim) group_size *= 2;
  const Grid grid = {ceil_div(args.hypothesis_count * args.head_count, kLayerThreads / 32),
                     kLayerThreads};
  dispatch_dtype(args.dtype, [&](auto element) {
    launch(cached_attention_kernel<decltype(element)>, grid, stream, args, group_size);
  });
}

}  // namespace
}  // namespace conmt
