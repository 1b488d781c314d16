// Reductions over rows, in a fixed order: within a block, and then over the blocks' partial sums.
#pragma once

#include "vector8.cuh"

namespace conmt {
namespace {

constexpr int kLayerThreads = 256;

// The rows of one of `partition_count` partitions.
struct RowRange {
  int64_t begin, end;

  CONMT_DEVICE RowRange(int64_t row_count, int64_t partition_count, int64_t partition) {
    const int size = (int(row_count) + int(partition_count) - 1) / int(partition_count);
    begin = partition * size;
    end = get_min(begin + size, row_count);
  }
};

// The block's threads form groups of `group_size`, each on different rows. Returns, to the first
// group, the sum of the vectors that all groups hold for the same columns.
CONMT_DEVICE Vector8 sum_over_groups(Vector8 thread_sum, int group_size) {
  __shared__ Packet<float, kVecSize> vectors[kLayerThreads];
  __syncthreads();  // an earlier call may still be reading
  vectors[threadIdx.x] = narrow_packet<float>(thread_sum);
  __syncthreads();
  if (int(threadIdx.x) >= group_size) return thread_sum;
  for (int other = threadIdx.x + group_size; other < kLayerThreads; other += group_size) {
    thread_sum = thread_sum + widen_packet(vectors[other]);
  }
  return thread_sum;
}

constexpr int kSumThreads = 1024;

// A block reduces 32 columns of one gradient, and each of its warps a subset of the partitions.
__global__ void __launch_bounds__(kSumThreads) add_partial_sums_kernel(const AddPartialSums args) {
  constexpr int kWarps = kSumThreads / 32;
  __shared__ float warp_results[kWarps][32];
  const int tile_count = ceil_div(args.hidden_size, 32);
  const int grad_index = blockIdx.x / tile_count;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int column = blockIdx.x % tile_count * 32 + lane;
  float* target = grad_index == 0   ? args.first_grad
                  : grad_index == 1 ? args.second_grad
                                    : args.third_grad;
  if (!target) return;

  float total = 0;
  if (column < args.hidden_size) {
#pragma unroll 8
    for (int partition = warp; partition < args.partition_count; partition += kWarps) {
      total +=
          args.partial_sums[(partition * args.grad_count + grad_index) * args.hidden_size + column];
    }
  }
  warp_results[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || column >= args.hidden_size) return;
  for (int other = 1; other < kWarps; ++other) total += warp_results[other][lane];
  target[column] += total;
}

void launch_add_partial_sums(const AddPartialSums& args, Stream stream) {
  const Grid grid = {args.grad_count * ceil_div(args.hidden_size, 32), kSumThreads};
  launch(add_partial_sums_kernel, grid, stream, args);
}

}  // namespace
}  // namespace conmt
