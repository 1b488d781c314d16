// Fused bias, activation, gate and dropout. A block processes 256 columns of one partition of the
// rows, and each of its warps one row at a time.
#pragma once

#include "partial_sums.cuh"

namespace conmt {
namespace {

constexpr int kTileColumns = 32 * kVecSize;

struct ActivationResult {
  float value, derivative;
};

CONMT_DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp2(-x * kLog2e)); }

CONMT_DEVICE ActivationResult apply_activation(int activation_type, float x) {
  if (activation_type == kGelu) {
    const float cdf = 0.5f + 0.5f * erff(x * 0.70710678f);
    return {x * cdf, cdf + x * 0.39894228f * fast_exp2(x * x * (-0.5f * kLog2e))};
  }
  // The other two are x * sigmoid(u): SiLU with u = x, and the tanh GELU with a cubic u.
  const float linear = activation_type == kSilu ? 1 : 1.59576912f;
  const float cubic = activation_type == kSilu ? 0 : 0.07135482f;
  const float cdf = sigmoid(x * (linear + cubic * x * x));
  return {x * cdf, cdf + x * cdf * (1 - cdf) * (linear + 3 * cubic * x * x)};
}

// Replaces the values by their activations, and returns the derivatives.
CONMT_DEVICE Vector8 apply_activation(int activation_type, Vector8& values) {
  Vector8 derivatives;
  if (activation_type == kIdentity || activation_type == kRelu) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const bool is_zeroed = activation_type == kRelu && values.data[i] <= 0;
      values.data[i] = is_zeroed ? 0 : values.data[i];
      derivatives.data[i] = is_zeroed ? 0 : 1;
    }
    return derivatives;
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    const ActivationResult result = apply_activation(activation_type, values.data[i]);
    values.data[i] = result.value;
    derivatives.data[i] = result.derivative;
  }
  return derivatives;
}

struct ColumnTile {
  int partition;
  ColumnSlice columns;
  RowRange rows;

  template <class Args>
  CONMT_DEVICE explicit ColumnTile(const Args& args)
      : partition(blockIdx.x % int(args.partition_count)),
        columns{int(blockIdx.x / int(args.partition_count) * kTileColumns +
                    threadIdx.x % 32 * kVecSize),
                int(args.hidden_size)},
        rows(args.row_count, args.partition_count, partition) {}

  // Calls body(row_offset, fetch(row_offset)) for each of this warp's rows. The next row is fetched
  // before this one is used, so that two loads are in flight.
  template <class Fetch, class Body>
  CONMT_DEVICE void for_each_row(Fetch fetch, Body body) const {
    const int64_t step = kLayerThreads / 32 * columns.hidden_size,
                  end = rows.end * columns.hidden_size;
    int64_t row_offset = (rows.begin + threadIdx.x / 32) * columns.hidden_size;
    if (row_offset >= end) return;
    for (auto next = fetch(row_offset); row_offset < end; row_offset += step) {
      const auto current = next;
      if (row_offset + step < end) next = fetch(row_offset + step);
      body(row_offset, current);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kLayerThreads) activation_kernel(const Activation args) {
  const Dropout dropout(args.dropout);
  const ColumnTile tile(args);
  const ColumnSlice columns = tile.columns;
  const Vector8 bias = columns.load<T>(args.bias);
  const auto fetch = [&](int64_t row_offset) { return columns.read<T>(args.inputs, row_offset); };
  tile.for_each_row(fetch, [&](int64_t row_offset, Packet<T, kVecSize> inputs) {
    Vector8 values = widen_packet(inputs) + bias;
    apply_activation(args.activation_type, values);
    if (args.gate) values = values * columns.load<T>(args.gate, row_offset);
    columns.store<T>(args.out, row_offset,
                     apply_dropout(dropout, values, row_offset + columns.column));
  });
}

template <class T>
__global__ void __launch_bounds__(kLayerThreads)
    activation_backward_kernel(const ActivationBackward args) {
  const Dropout dropout(args.dropout);
  const ColumnTile tile(args);
  const ColumnSlice columns = tile.columns;
  const Vector8 bias = columns.load<T>(args.bias);
  Vector8 bias_grad = {};
  struct Operands {
    Packet<T, kVecSize> out_grad, inputs;
  };
  const auto fetch = [&](int64_t row_offset) {
    return Operands{columns.read<T>(args.out_grad, row_offset),
                    columns.read<T>(args.inputs, row_offset)};
  };
  tile.for_each_row(fetch, [&](int64_t row_offset, Operands operands) {
    Vector8 grad = widen_packet(operands.out_grad);
    Vector8 values = widen_packet(operands.inputs) + bias;
    const Vector8 derivatives = apply_activation(args.activation_type, values);
    grad = apply_dropout(dropout, grad, row_offset + columns.column);
    if (args.gate) {
      columns.store<T>(args.gate_grad, row_offset, grad * values);
      grad = grad * columns.load<T>(args.gate, row_offset);
    }
    grad = grad * derivatives;
    if (args.input_grad) columns.store<T>(args.input_grad, row_offset, grad);
    bias_grad = bias_grad + grad;
  });
  if (!args.partial_sums) return;
  bias_grad = sum_over_groups(bias_grad, 32);
  if (threadIdx.x < 32)
    columns.store<float>(args.partial_sums, tile.partition * args.hidden_size, bias_grad);
}

template <class Args>
Grid get_tile_grid(const Args& args) {
  return {args.partition_count * ceil_div(args.hidden_size, kTileColumns), kLayerThreads};
}

void launch_activation(const Activation& args, Stream stream) {
  dispatch_dtype(args.dtype, [&](auto element) {
    launch(activation_kernel<decltype(element)>, get_tile_grid(args), stream, args);
  });
}

void launch_activation_backward(const ActivationBackward& args, Stream stream) {
  dispatch_dtype(args.dtype, [&](auto element) {
    launch(activation_backward_kernel<decltype(element)>, get_tile_grid(args), stream, args);
  });
}

}  // namespace
}  // namespace conmt
