// Vectorized loads and stores, and reductions over a block.
#pragma once

#include <type_traits>

#ifdef __CUDACC__
#include "device.cuh"
#else
#include "emulated_tensor_cores.h"
#include "emulator.h"
#endif

namespace conmt {
namespace {

CONMT_DEVICE float widen(float value) { return value; }
CONMT_DEVICE void narrow(float value, float& to) { to = value; }

template <int N>
using Constant = std::integral_constant<int, N>;

// N consecutive elements in one thread's registers.
template <int N>
struct Values {
  static constexpr int kCount = N;
  float data[N];
};

#define CONMT_ELEMENTWISE(op)                                       \
  template <int N>                                                  \
  CONMT_INLINE Values<N> operator op(Values<N> a, Values<N> b) {    \
    for (int i = 0; i < N; ++i) a.data[i] = a.data[i] op b.data[i]; \
    return a;                                                       \
  }                                                                 \
  template <int N>                                                  \
  CONMT_INLINE Values<N> operator op(Values<N> a, float b) {        \
    for (int i = 0; i < N; ++i) a.data[i] = a.data[i] op b;         \
    return a;                                                       \
  }
CONMT_ELEMENTWISE(+)
CONMT_ELEMENTWISE(-)
CONMT_ELEMENTWISE(*)
CONMT_ELEMENTWISE(/)

// N elements in their storage format. The alignment makes a copy one instruction per 16 bytes.
// Whole words avoid a stall on the load, which unpacking it immediately would cause.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packet {
  using Word = std::conditional_t<N == 1, T, uint32_t>;
  Word words[N * sizeof(T) / sizeof(Word)];
};

template <int N, class T>
CONMT_DEVICE Packet<T, N> load_packet(const T* from) {
  return *check_alignment(reinterpret_cast<const Packet<T, N>*>(from));
}

template <int N, class T>
CONMT_DEVICE void store_packet(T* to, Packet<T, N> packet) {
  *check_alignment(reinterpret_cast<Packet<T, N>*>(to)) = packet;
}

template <int N, class T>
CONMT_DEVICE Values<N> widen_packet(Packet<T, N> packet) {
  Values<N> values;
  if constexpr (N == 1) {
    values.data[0] = widen(packet.words[0]);
  } else if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values.data[i] = widen(T{uint16_t(packet.words[i / 2] >> i % 2 * 16)});
  } else {
    memcpy(&values, &packet, sizeof packet);
  }
  return values;
}

template <class T, int N>
CONMT_DEVICE Packet<T, N> narrow_packet(Values<N> values) {
  Packet<T, N> packet;
  if constexpr (N == 1) {
    narrow(values.data[0], packet.words[0]);
  } else if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      packet.words[i] = narrow_pair(values.data[2 * i], values.data[2 * i + 1], T{});
    }
  } else {
    memcpy(&packet, &values, sizeof packet);
  }
  return packet;
}

template <int N, class T>
CONMT_DEVICE Values<N> load_values(const T* from) {
  return widen_packet(load_packet<N>(from));
}

template <int N, class T>
CONMT_DEVICE void store_values(T* to, Values<N> values) {
  store_packet(to, narrow_packet<T>(values));
}

template <int N>
CONMT_DEVICE float sum_elements(Values<N> values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += values.data[i];
  return sum;
}

// Over the four adjacent lanes that share a row of an attention tile.
CONMT_DEVICE float sum_over_row(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}

CONMT_DEVICE float reduce_row_max(float value) {
  value = fmaxf(value, shuffle_xor(value, 1));
  return fmaxf(value, shuffle_xor(value, 2));
}

// Every thread gets the same result, combined in a fixed order.
template <class T, class Combine>
CONMT_DEVICE T reduce_block(T value, T identity, Combine combine) {
  __shared__ T warp_results[32], block_result;
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int mask = 16; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  if (lane == 0) warp_results[warp] = value;
  __syncthreads();
  if (warp == 0) {
    value = lane < blockDim.x / 32 ? warp_results[lane] : identity;
    for (int mask = 16; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
    if (lane == 0) block_result = value;
  }
  __syncthreads();
  return block_result;
}

}  // namespace
}  // namespace conmt
