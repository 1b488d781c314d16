// Reductions over rows, through partial sums.
#pragma once

#include "../common/layers.h"
#include "runtime.h"
#include "simd.h"

namespace conmt {
namespace {

CONMT_INLINE void accumulate_vector(float* sums, Floats values, int64_t count) {
  store(sums, load(sums, count) + values, count);
}

// Calls body(element, partition, begin_row, end_row) for each partition, in parallel.
template <class Args, class Body>
void for_each_partition(const Args& args, Body body) {
  parallel_for(args.partition_count, 1, [&](int64_t first, int64_t last) {
    for (int64_t partition = first; partition < last; ++partition) {
      const int64_t begin = args.row_count * partition / args.partition_count;
      const int64_t end = args.row_count * (partition + 1) / args.partition_count;
      dispatch_dtype(args.dtype, [&](auto element) { body(element, partition, begin, end); });
    }
  });
}

void run_add_partial_sums(const AddPartialSums& args) {
  float* const targets[] = {args.first_grad, args.second_grad, args.third_grad};
  for (int64_t grad_index = 0; grad_index < args.grad_count; ++grad_index) {
    if (!targets[grad_index]) continue;
    for_each_vector(0, args.hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      Floats total = {};
      for (int64_t partition = 0; partition < args.partition_count; ++partition) {
        total += load(args.partial_sums +
                          (partition * args.grad_count + grad_index) * args.hidden_size + offset,
                      count);
      }
      accumulate_vector(targets[grad_index] + offset, total, count);
    });
  }
}

}  // namespace
}  // namespace conmt
