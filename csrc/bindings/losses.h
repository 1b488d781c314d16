// The row loss.
#pragma once

#include "kernel_args.h"

namespace conmt {

inline void bind_objective() {
  using Args = Objective;
  KernelArgs<Args>()
      .FIELD(nll_weight)
      .FIELD(teacher_nll_weight)
      .FIELD(kl_weight)
      .FIELD(reverse_kl_weight)
      .FIELD(smoothing)
      .FIELD(temperature)
      .FIELD(jsd_weight)
      .FIELD(z_loss_weight)
      .FIELD(logit_scale)
      .FIELD(softcap)
      .FIELD(teacher_logit_scale)
      .FIELD(teacher_softcap);
}

inline void bind_row_loss(Builds& builds) {
  using Args = RowLoss;
  KernelArgs<Args>()
      .FIELD(student)
      .FIELD(teacher)
      .FIELD(labels)
      .FIELD(mask)
      .FIELD(class_weight)
      .FIELD(mean_class_weight)
      .FIELD(scale)
      .FIELD(divisor)
      .FIELD(terms)
      .FIELD(softmax_stats)
      .FIELD(student_grad)
      .FIELD(teacher_grad)
      .FIELD(objective)
      .FIELD(row_count)
      .FIELD(vocab_size)
      .FIELD(row_stride)
      .FIELD(teacher_row_stride)
      .FIELD(scale_stride)
      .FIELD(ignore_index)
      .FIELD(dtype);
  builds.bind("RowLoss", &CpuKernels::row_loss);
  builds.bind("RowLoss", &CudaKernels::row_loss);
}

inline void bind_losses(Builds& builds) {
  bind_objective();
  bind_row_loss(builds);
}

}  // namespace conmt
