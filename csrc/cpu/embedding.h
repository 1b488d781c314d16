// The embedding lookup and its gradient.
#pragma once

#include "partial_sums.h"

namespace conmt {
namespace {

template <class T>
void embed_row(const Embedding args, int64_t row) {
  const int64_t hidden_size = args.hidden_size, id = args.ids[row];
  const T* table = static_cast<const T*>(args.table);
  T* out = static_cast<T*>(args.out) + row * hidden_size;
  for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
    Floats values = id < 0 ? Floats{} : load(table + id * hidden_size + offset, count) * args.scale;
    if (args.positions)
      values += load(args.position_table + args.positions[row] * hidden_size + offset, count);
    store(out + offset, values, count);
  });
}

void run_embedding(const Embedding& args) {
  for (int64_t row = 0; row < args.row_count; ++row) {
    if (args.ids[row] >= args.vocab_size)
      throw_index_error("token", args.ids[row], args.vocab_size);
  }
  parallel_for(args.row_count, 1 + 32768 / args.hidden_size, [&](int64_t begin, int64_t end) {
    dispatch_dtype(args.dtype, [&](auto element) {
      for (int64_t row = begin; row < end; ++row) embed_row<decltype(element)>(args, row);
    });
  });
}

// Accumulates the gradient rows of the id that starts at sorted_ids[first].
template <class T>
void accumulate_id_grad(const EmbeddingBackward args, int64_t first) {
  const int64_t hidden_size = args.hidden_size, id = args.sorted_ids[first];
  for (int64_t index = first; index < args.row_count && args.sorted_ids[index] == id; ++index) {
    const T* grad = static_cast<const T*>(args.out_grad) + args.order[index] * hidden_size;
    for_each_vector(0, hidden_size, [&](int64_t offset, int64_t count) INLINE_LAMBDA {
      accumulate_vector(args.table_grad + id * hidden_size + offset,
                        load(grad + offset, count) * args.scale, count);
    });
  }
}

void run_embedding_backward(const EmbeddingBackward& args) {
  parallel_for(args.row_count, 1 + 32768 / args.hidden_size, [&](int64_t begin, int64_t end) {
    dispatch_dtype(args.dtype, [&](auto element) {
      for (int64_t index = begin; index < end; ++index) {
        const int32_t id = args.sorted_ids[index];
        const bool is_first = index == 0 || args.sorted_ids[index - 1] != id;
        if (id >= 0 && is_first) accumulate_id_grad<decltype(element)>(args, index);
      }
    });
  });
}

}  // namespace
}  // namespace conmt
