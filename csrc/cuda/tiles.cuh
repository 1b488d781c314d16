// Tiles of 32 rows in shared memory, and their matmuls, for a block of four warps.
#pragma once

#include <type_traits>

#include "vector8.cuh"

namespace conmt {
namespace {

constexpr int kTile = kAttentionTile, kTileThreads = 128;
constexpr int kFragment = 16;  // the dimension of a tensor core's matrices

template <class T, int kColumns>
struct alignas(32) Tile {
  static constexpr int kStride = kColumns + 16 / sizeof(T);  // the padding spreads rows over banks
  T data[kTile][kStride];

  // Element (row, column) of the tile, or of its transpose.
  template <bool kTransposed>
  CONMT_DEVICE const T* get_address(int row, int column) const {
    return kTransposed ? &data[column][row] : &data[row][column];
  }
};

// Outside matmuls, four threads share each row of a tile, with interleaved vectors.
CONMT_DEVICE int get_tile_row() { return threadIdx.x / 4; }
CONMT_DEVICE int get_tile_column(int vector = 0) {
  return (4 * vector + threadIdx.x % 4) * kVecSize;
}

template <class T, int kColumns>
CONMT_DEVICE Vector8 load_thread_vector(const Tile<T, kColumns>& tile, int vector = 0) {
  return load_values<kVecSize>(&tile.data[get_tile_row()][get_tile_column(vector)]);
}

template <class T, int kColumns>
CONMT_DEVICE void store_thread_vector(Tile<T, kColumns>& tile, Vector8 values) {
  store_values(&tile.data[get_tile_row()][get_tile_column()], values);
}

template <int kColumns>
constexpr int kVectorsPerThread = kColumns / (4 * kVecSize);

// A thread's vectors, staged in registers. Loading several before storing any hides latency.
template <class T, int kColumns>
struct RegisterFragment {
  Packet<T, kVecSize> vectors[kVectorsPerThread<kColumns>];

  CONMT_DEVICE void store_to_tile(Tile<T, kColumns>& tile) const {
#pragma unroll
    for (int vector = 0; vector < kVectorsPerThread<kColumns>; ++vector) {
      store_packet(&tile.data[get_tile_row()][get_tile_column(vector)], vectors[vector]);
    }
  }

  CONMT_DEVICE float compute_dot(const RegisterFragment& other) const {
    float sum = 0;
#pragma unroll
    for (int vector = 0; vector < kVectorsPerThread<kColumns>; ++vector) {
      sum += sum_elements(widen_packet(vectors[vector]) * widen_packet(other.vectors[vector]));
    }
    return sum;
  }
};

// A warp's 16 x 16 accumulator, on tensor cores.
template <class Element>
struct WarpAccumulator {
  wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float> sums;

  CONMT_DEVICE WarpAccumulator() { wmma::fill_fragment(sums, 0.0f); }

  template <bool kTransposed>
  using Layout = std::conditional_t<kTransposed, wmma::col_major, wmma::row_major>;

  template <bool kLeftTransposed, bool kRightTransposed, class Left, class Right>
  CONMT_DEVICE void add(const Left& left, const Right& right, int row, int column, int inner) {
    wmma::fragment<wmma::matrix_a, kFragment, kFragment, kFragment, Element,
                   Layout<kLeftTransposed>>
        a;
    wmma::fragment<wmma::matrix_b, kFragment, kFragment, kFragment, Element,
                   Layout<kRightTransposed>>
        b;
    const void* left_origin = left.template get_address<kLeftTransposed>(row, inner);
    const void* right_origin = right.template get_address<kRightTransposed>(inner, column);
    load_shared_matrix(a, static_cast<const Element*>(left_origin), Left::kStride);
    load_shared_matrix(b, static_cast<const Element*>(right_origin), Right::kStride);
    wmma::mma_sync(sums, a, b, sums);
  }

  template <class Out>
  CONMT_DEVICE void store(Out& out, int row, int column) const {
    wmma::store_matrix_sync(&out.data[row][column], sums, Out::kStride, wmma::mem_row_major);
  }
};

// The fallback for types that tensor cores do not support. Each lane holds half a row.
template <>
struct WarpAccumulator<void> {
  Vector8 sums = {};

  static CONMT_DEVICE int get_lane_row() { return threadIdx.x % 32 / 2; }
  static CONMT_DEVICE int get_lane_column() { return threadIdx.x % 2 * kVecSize; }

  template <bool kLeftTransposed, bool kRightTransposed, class Left, class Right>
  CONMT_DEVICE void add(const Left& left, const Right& right, int row, int column, int inner) {
#pragma unroll 2
    for (int k = inner; k < inner + kFragment; ++k) {
      const float factor =
          widen(*left.template get_address<kLeftTransposed>(row + get_lane_row(), k));
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        const auto* other =
            right.template get_address<kRightTransposed>(k, column + get_lane_column() + i);
        sums.data[i] += factor * widen(*other);
      }
    }
  }

  template <class Out>
  CONMT_DEVICE void store(Out& out, int row, int column) const {
    store_values(&out.data[row + get_lane_row()][column + get_lane_column()], sums);
  }
};

// A matmul accumulator [32, kColumns], distributed over the registers of the block's warps.
template <class T, int kColumns>
struct TileAccumulator {
  static constexpr int kFragmentCount = kColumns / (2 * kFragment);
  WarpAccumulator<typename TensorCoreElement<T>::Type> fragments[kFragmentCount];

  static CONMT_DEVICE int get_row() { return threadIdx.x / 32 % 2 * kFragment; }
  static CONMT_DEVICE int get_column(int fragment) {
    return (2 * fragment + threadIdx.x / 64) * kFragment;
  }

  template <int kInner, bool kLeftTransposed, bool kRightTransposed, class Left, class Right>
  CONMT_DEVICE void add(const Left& left, const Right& right) {
#pragma unroll
    for (int inner = 0; inner < kInner; inner += kFragment) {
#pragma unroll
      for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
        fragments[fragment].template add<kLeftTransposed, kRightTransposed>(
            left, right, get_row(), get_column(fragment), inner);
      }
    }
  }

  CONMT_DEVICE void add_product(const Tile<T, kTile>& left, const Tile<T, kColumns>& right) {
    add<kTile, false, false>(left, right);
  }

  CONMT_DEVICE void add_left_transposed(const Tile<T, kTile>& left,
                                        const Tile<T, kColumns>& right) {
    add<kTile, true, false>(left, right);
  }

  template <int kInner>
  CONMT_DEVICE void add_right_transposed(const Tile<T, kInner>& left,
                                         const Tile<T, kInner>& right) {
    add<kInner, false, true>(left, right);
  }

  CONMT_DEVICE void store(Tile<float, kColumns>& out) const {
#pragma unroll
    for (int fragment = 0; fragment < kFragmentCount; ++fragment)
      fragments[fragment].store(out, get_row(), get_column(fragment));
  }
};

}  // namespace
}  // namespace conmt
