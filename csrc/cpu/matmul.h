// Matmul with a fused epilogue. It exists because torch's CPU libraries either lack fp32 output for
// bf16, recompile for each new shape (oneDNN), or run at under half speed on AMD processors (MKL).
// Results are deterministic for a given thread count.
#pragma once

#include "dropout.h"
#include "panels.h"
#include "runtime.h"
#include "skinny_matmul.h"

namespace conmt {
namespace {

// A tile of the result stays in registers: 6 x 4 vectors of 32, or 6 x 2 of 16.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2,
              kTileColumns = kTileVectors * kLanes;
// A left panel spans whole tiles and whole vectors. A narrower one uses less of L1 per tile.
constexpr int kLeftWidth = kLanes == 16 ? 48 : 24, kRowBlock = 192;
constexpr int64_t kInnerWords = 256, kRightWords = kLanes == 16 ? 1 << 17 : 1 << 16;  // half of L2

#define FOR_TILE(r, v)                                        \
  _Pragma("GCC unroll 6") for (int r = 0; r < kTileRows; ++r) \
      _Pragma("GCC unroll 4") for (int v = 0; v < kTileVectors; ++v)

template <class T, class Out>
struct BlockedMatmul {
  const Matmul& args;
  const Dropout dropout{args.dropout};

  // Row r of the tile reads its words from left[r], kStep apart.
  template <int kStep>
  __attribute__((noinline)) void compute_tile(const char* const (&left)[kTileRows],
                                              const uint32_t* right, int64_t word_count,
                                              int64_t row, int64_t row_count, int64_t column,
                                              bool is_first_block) const {
    const int64_t stride = args.column_count, first = row * stride + column;
    Out* const out = static_cast<Out*>(args.out) + first;
    const int64_t column_count = get_min(kTileColumns, stride - column);
    const bool accumulates = args.accumulate || !is_first_block;
    Floats sums[kTileRows][kTileVectors];
    FOR_TILE(r, v) {
      sums[r][v] = Floats{};
      if (r < row_count && v * kLanes * sizeof(Out) % 64 == 0)
        __builtin_prefetch(out + r * stride + v * kLanes, 1);
    }
    for (int64_t word = 0; word < word_count; ++word) {
      FOR_TILE(r, v) {
        const Words factor = Words{} + read<uint32_t>(left[r] + 4 * kStep * word);
        sums[r][v] = multiply_add<T>(sums[r][v], factor,
                                     read<Words>(right + word * kTileColumns + v * kLanes));
      }
    }

    const T* const bias =
        args.bias && is_first_block ? static_cast<const T*>(args.bias) + column : nullptr;
    const T* const gate = args.gate ? static_cast<const T*>(args.gate) + first : nullptr;
    const bool relu = args.relu;
    const Dropout local_dropout = dropout;
    const auto apply_epilogue = [&](Floats sum, int r, int v, int64_t count,
                                    bool is_linear) INLINE_LAMBDA {
      const int64_t offset = r * stride + v * kLanes;
      if (bias) sum += load(bias + v * kLanes, count);
      if (!is_linear && relu)
        sum = apply_dropout(local_dropout, get_max(Floats{}, sum), first + offset);
      if (!is_linear && gate)
        sum = load(gate + offset, count) > 0.0f ? sum * local_dropout.dropout_scale : Floats{};
      store(out + offset, accumulates ? sum + load(out + offset, count) : sum, count);
    };
    if (row_count == kTileRows && column_count == kTileColumns) {
      if (!relu && !gate) {
        FOR_TILE(r, v) apply_epilogue(sums[r][v], r, v, kLanes, true);
      } else {
        FOR_TILE(r, v) apply_epilogue(sums[r][v], r, v, kLanes, false);
      }
      return;
    }
    Floats edge[kTileRows][kTileVectors];  // indexing `sums` at run time would spill it throughout
    FOR_TILE(r, v) edge[r][v] = sums[r][v];
    for (int r = 0; r < row_count; ++r) {
      for (int v = 0; v * kLanes < column_count; ++v)
        apply_epilogue(edge[r][v], r, v, column_count - v * kLanes, false);
    }
  }

  void accumulate_bias_grad(const uint32_t* panels, int64_t word_count, int64_t row,
                            int64_t row_count) const {
    for_each_vector(0, row_count, [&](int64_t line, int64_t count) {
      const uint32_t* panel =
          panels + line / kLeftWidth * word_count * kLeftWidth + line % kLeftWidth;
      Floats sum = {}, other = {};
      for (int64_t word = 0; word < word_count; ++word) {
        const Floats next =
            multiply_add<T>(sum, read<Words>(panel + word * kLeftWidth), Words{} + kOnes<T>);
        sum = other, other = next;
      }
      float* total = args.bias_grad + row + line;
      store(total, load(total, count) + (sum + other), count);
    });
  }

  // Computes one thread's block of the output.
  void run(int64_t first_row, int64_t end_row, int64_t first_column, int64_t end_column) const {
    // Partial sums accumulate in the output, which must then be fp32 and have no activation.
    const bool may_split = sizeof(Out) == 4 && !args.relu && !args.gate;
    const int64_t total_words = ceil_div(args.inner_size, kElementsPerWord<T>);
    const int64_t block_count = may_split && total_words ? ceil_div(total_words, kInnerWords) : 1;
    const int64_t block_words = round_up(ceil_div(total_words, block_count) + !total_words, kLanes);
    // With few rows a panel has little reuse, so it must stay in L1.
    const int64_t max_columns =
        end_row - first_row <= 4 * kTileRows ? 1 : ceil_div(kRightWords, block_words);
    const int64_t block_columns =
        round_up(get_min(max_columns, end_column - first_column), kTileColumns);
    const bool in_place = args.left.inner_stride == 1 && sizeof(T) * kElementsPerWord<T> == 4 &&
                          args.inner_size % kElementsPerWord<T> == 0 && !args.bias_grad;
    auto* right =
        reinterpret_cast<uint32_t*>(get_thread_scratch((block_columns + kRowBlock) * block_words));
    uint32_t* packed_left = right + block_columns * block_words;

    for (int64_t column = first_column; column < end_column; column += block_columns) {
      const int64_t column_count = get_min(block_columns, end_column - column);
      for (int64_t inner = 0; inner < args.inner_size || inner == 0;
           inner += block_words * kElementsPerWord<T>) {
        const int64_t inner_count =
            get_min(block_words * kElementsPerWord<T>, args.inner_size - inner);
        const int64_t word_count = ceil_div(inner_count, kElementsPerWord<T>);
        pack_panels<T, kTileColumns>(args.right, column, column_count, inner, inner_count, right);
        const int64_t row_block = in_place ? kRowBlock / 4 : kRowBlock;
        for (int64_t row = first_row; row < end_row; row += row_block) {
          const int64_t row_count = get_min(row_block, end_row - row);
          if (!in_place)
            pack_panels<T, kLeftWidth>(args.left, row, row_count, inner, inner_count, packed_left);
          if (args.bias_grad && column == 0)
            accumulate_bias_grad(packed_left, word_count, row, row_count);
          const T* origin =
              static_cast<const T*>(args.left.data) + row * args.left.outer_stride + inner;
          for (int64_t tile_column = 0; tile_column < column_count; tile_column += kTileColumns) {
            for (int64_t tile_row = 0; tile_row < row_count; tile_row += kTileRows) {
              const int64_t height = get_min(kTileRows, row_count - tile_row);
              const char* left[kTileRows];
              for (int r = 0; r < kTileRows; ++r) {
                const uint64_t line = tile_row + get_min(r, height - 1);
                left[r] =
                    in_place ? reinterpret_cast<const char*>(origin + line * args.left.outer_stride)
                             : reinterpret_cast<const char*>(
                                   packed_left + line / kLeftWidth * word_count * kLeftWidth +
                                   line % kLeftWidth);
              }
              const auto kernel = in_place ? &BlockedMatmul::compute_tile<1>
                                           : &BlockedMatmul::compute_tile<kLeftWidth>;
              (this->*kernel)(left, right + tile_column * word_count, word_count, row + tile_row,
                              height, column + tile_column, inner == 0);
            }
          }
        }
      }
    }
  }
};

// A weight gradient has a small output and a long inner dimension. Threads that split the output
// would each pack a whole operand, so they split the inner dimension instead.
bool should_split_k(const Matmul& args) {
  // The reduction is serial.
  const bool has_few_threads = args.thread_count > 1 && args.thread_count <= 4;
  return has_few_threads && args.inner_size >= 512 * args.thread_count &&
         args.out_dtype == kFloat32 && args.row_count * args.column_count <= 1 << 16 &&
         !args.bias && !args.relu && !args.gate;
}

template <class T>
void multiply_split_k(const Matmul& args) {
  const int64_t size = args.row_count * args.column_count,
                stride = round_up(size + args.row_count, 16);
  const int64_t slice_size = round_up(ceil_div(args.inner_size, args.thread_count), 2);
  float* partial_sums = get_shared_scratch((args.thread_count - 1) * stride);
  parallel_for(args.thread_count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) {
      Matmul slice = args;
      const int64_t first = thread * slice_size;
      slice.inner_size = get_min(slice_size, args.inner_size - first);
      slice.left.data = static_cast<const T*>(args.left.data) + first * args.left.inner_stride;
      slice.right.data = static_cast<const T*>(args.right.data) + first * args.right.inner_stride;
      if (thread > 0) {
        float* thread_out = partial_sums + (thread - 1) * stride;
        memset(thread_out + size, 0, args.row_count * sizeof(float));
        slice.out = thread_out;
        slice.bias_grad = args.bias_grad ? thread_out + size : nullptr;
        slice.accumulate = false;
      }
      BlockedMatmul<T, float>{slice}.run(0, args.row_count, 0, args.column_count);
    }
  });
  float* out = static_cast<float*>(args.out);
  for (int64_t thread = 1; thread < args.thread_count; ++thread) {
    const float* thread_out = partial_sums + (thread - 1) * stride;
    for (int64_t offset = 0; offset < size; ++offset) out[offset] += thread_out[offset];
    for (int64_t row = 0; args.bias_grad && row < args.row_count; ++row)
      args.bias_grad[row] += thread_out[size + row];
  }
}

void run_matmul(const Matmul& args) {
  if (args.row_count == 0 || args.column_count == 0) return;
  if (should_split_k(args)) {
    return dispatch_dtype(args.dtype,
                          [&](auto element) { multiply_split_k<decltype(element)>(args); });
  }
  // Threads split the rows, as in the adjacent kernels, unless each would have too few to amortize
  // packing the right operand.
  const int64_t work = (args.row_count + 8) * args.column_count * args.inner_size;
  const int64_t thread_count = get_min(args.thread_count, 1 + work / (1 << 21));
  const int64_t panel_count = ceil_div(args.column_count, kTileColumns),
                tile_count = ceil_div(args.row_count, kTileRows);
  int64_t grid_rows = args.row_count <= kMaxSkinnyRows ? 1 : thread_count;
  while (grid_rows > 1 &&
         (thread_count % grid_rows ||
          (args.row_count / grid_rows < 256 &&
           args.row_count / grid_rows < args.column_count * grid_rows / thread_count / 2)))
    --grid_rows;
  const int64_t grid_columns = thread_count / grid_rows;
  parallel_for(thread_count, 1, [&](int64_t first, int64_t last) {
    for (int64_t partition = first; partition < last; ++partition) {
      const auto get_row = [&](int64_t i) {
        return get_min(tile_count * i / grid_rows * kTileRows, args.row_count);
      };
      const auto get_column = [&](int64_t j) {
        return get_min(panel_count * j / grid_columns * kTileColumns, args.column_count);
      };
      const int64_t i = partition / grid_columns, j = partition % grid_columns;
      if (get_row(i) == get_row(i + 1) || get_column(j) == get_column(j + 1)) continue;
      dispatch_dtype(args.dtype, [&](auto element) {
        using T = decltype(element);
        if (is_skinny_matmul(args))
          return multiply_skinny<T>(args, get_column(j), get_column(j + 1));
        if (args.out_dtype == kFloat32)
          return BlockedMatmul<T, float>{args}.run(get_row(i), get_row(i + 1), get_column(j),
                                                   get_column(j + 1));
        BlockedMatmul<T, T>{args}.run(get_row(i), get_row(i + 1), get_column(j), get_column(j + 1));
      });
    }
  });
}

}  // namespace
}  // namespace conmt
