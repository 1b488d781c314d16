// Arguments of the CPU's fused matmul. backends/primitives.py documents them.
#pragma once

#include "dropout.h"
#include "types.h"

namespace conmt {

// The outer dimension is the left operand's rows or the right operand's columns. A "line" is one
// index of it.
struct Operand {
  const void* data;
  int64_t outer_stride, inner_stride;  // in elements; one of them is 1
};

struct Matmul {
  Operand left, right;
  void* out;
  const void *bias, *gate;
  float* bias_grad;
  DropoutMask dropout;
  int64_t row_count, column_count, inner_size, thread_count;
  bool accumulate, relu;
  Dtype dtype, out_dtype;
};

}  // namespace conmt
