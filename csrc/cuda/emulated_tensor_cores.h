// The tensor-core instructions that the kernels use, on the host. The distribution of a WMMA
// fragment over a warp is undocumented; here the warp's first lane holds all of it.
#pragma once

#include <type_traits>

#include "emulator.h"

namespace conmt {
namespace {

template <class T>
struct TensorCoreElement {
  using Type = std::conditional_t<sizeof(T) == 2, T, void>;
};

namespace wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

constexpr int kSide = 16;

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M == kSide && N == kSide && K == kSide);
  float data[kSide][kSide];
};

inline bool is_fragment_owner() { return threadIdx.x % 32 == 0; }

// Checks WMMA's alignment requirements.
template <class T>
void check_matrix(const T* matrix, unsigned stride) {
  CONMT_DEVICE_CHECK(uintptr_t(matrix) % 32 == 0, "misaligned matrix");
  CONMT_DEVICE_CHECK(stride * sizeof(T) % 16 == 0, "misaligned stride");
}

template <class Fragment>
void fill_fragment(Fragment& fragment, float value) {
  if (!is_fragment_owner()) return;
  for (auto& row : fragment.data) {
    for (float& element : row) element = value;
  }
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, kSide, kSide, kSide, T, Layout>& to, const T* from,
                      unsigned stride) {
  if (!is_fragment_owner()) return;
  check_matrix(from, stride);
  constexpr bool kByRows = std::is_same_v<Layout, row_major>;
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column) {
      to.data[row][column] = widen(from[kByRows ? row * stride + column : column * stride + row]);
    }
  }
}

template <class Sums>
void store_matrix_sync(float* to, const Sums& from, unsigned stride, layout_t) {
  if (!is_fragment_owner()) return;
  check_matrix(to, stride);
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column)
      to[row * stride + column] = from.data[row][column];
  }
}

template <class Sums, class Left, class Right>
void mma_sync(Sums& out, const Left& left, const Right& right, const Sums& start) {
  if (!is_fragment_owner()) return;
  Sums sums = start;
  for (int row = 0; row < kSide; ++row) {
    for (int inner = 0; inner < kSide; ++inner) {
      for (int column = 0; column < kSide; ++column) {
        sums.data[row][column] += left.data[row][inner] * right.data[inner][column];
      }
    }
  }
  out = sums;
}

}  // namespace wmma

template <class Fragment, class Element>
void load_shared_matrix(Fragment& fragment, const Element* origin, unsigned stride) {
  wmma::load_matrix_sync(fragment, origin, stride);
}

inline bool has_warp_mma(int) { return true; }

// The operands are in the lanes that PTX documents for mma.m16n8k16.
template <class T>
void multiply_add_16x8x16(float (&sums)[4], const uint32_t (&left)[4], const uint32_t (&right)[2],
                          T) {
  struct Operands {
    float left[8], right[4];
  } lane_operands;
  for (int i = 0; i < 8; ++i) lane_operands.left[i] = widen(T{uint16_t(left[i / 2] >> i % 2 * 16)});
  for (int i = 0; i < 4; ++i)
    lane_operands.right[i] = widen(T{uint16_t(right[i / 2] >> i % 2 * 16)});
  const auto get_operands = running_block->exchange(lane_operands);
  const unsigned lane = threadIdx.x % 32;
  for (int member = 0; member < 4; ++member) {
    const Operands rows = get_operands(lane / 4 * 4 + member);
    for (int column = 0; column < 2; ++column) {
      const Operands columns = get_operands((lane % 4 * 2 + column) * 4 + member);
      for (int half = 0; half < 2; ++half) {
        for (int k = 0; k < 4; ++k)
          sums[2 * half + column] += rows.left[k / 2 * 4 + 2 * half + k % 2] * columns.right[k];
      }
    }
  }
}

inline uint32_t transpose_8x8(uint32_t pair) {
  const auto get_pair = running_block->exchange(pair);
  const unsigned row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto get_element = [&](unsigned source_row) {
    return get_pair(4 * source_row + row / 2) >> row % 2 * 16 & 0xffff;
  };
  return get_element(column) | get_element(column + 1) << 16;
}

}  // namespace
}  // namespace conmt
