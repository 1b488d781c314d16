// One step of beam search. Each block processes one sentence.
#pragma once

#include "../common/beam_step.h"
#include "block.cuh"

namespace conmt {
namespace {

constexpr int kBeamThreads = 64;

__global__ void __launch_bounds__(kBeamThreads) beam_step_kernel(const BeamStep args) {
  float* scratch = static_cast<float*>(get_dynamic_shared_memory());
  const SentenceBeam beam(args, blockIdx.x, scratch);
  const bool is_active = args.beams.is_active[blockIdx.x];
  __syncthreads();  // every thread has read the position and the flag
  for (int i = threadIdx.x; i < args.beam_size; i += kBeamThreads)
    ++args.beams.positions[blockIdx.x * args.beam_size + i];
  if (!is_active) return;
  if (threadIdx.x == 0) beam.select_hypotheses();
  __syncthreads();
  int32_t* buffers = reinterpret_cast<int32_t*>(scratch + beam.get_scratch_size(args.beam_size));
  for (int column = threadIdx.x; column < beam.get_column_count(); column += kBeamThreads)
    beam.update_column(column, buffers + threadIdx.x * args.beam_size);
}

void launch_beam_step(const BeamStep& args, Stream stream) {
  const int64_t word_count =
      SentenceBeam::get_scratch_size(args.beam_size) + kBeamThreads * args.beam_size;
  launch(beam_step_kernel, {args.sentence_count, kBeamThreads, 4 * word_count}, stream, args);
}

}  // namespace
}  // namespace conmt
