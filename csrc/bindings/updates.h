// The weight update.
#pragma once

#include "kernel_args.h"

namespace conmt {

inline void bind_update(Builds& builds) {
  using Args = Update;
  KernelArgs<Args>()
      .FIELD(segments)
      .FIELD(lr)
      .FIELD(grad_scale)
      .FIELD(found_inf)
      .FIELD(norm)
      .FIELD(workspace)
      .FIELD(segment_count)
      .FIELD(chunk_count)
      .FIELD(beta1)
      .FIELD(beta2)
      .FIELD(eps)
      .FIELD(weight_decay)
      .FIELD(max_norm)
      .FIELD(adam)
      .FIELD(zero_grads)
      .FIELD(has_second_moment)
      .FIELD(has_low_precision)
      .FIELD(has_compensation);
  builds.bind("Update", &CpuKernels::update);
  builds.bind("Update", &CudaKernels::update);
}

}  // namespace conmt
