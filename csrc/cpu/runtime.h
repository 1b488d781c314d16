// Threads and scratch memory for the CPU kernels.
#pragma once

#include <stdint.h>

namespace conmt {

// Takes the address of torch's `torch_parallel_for`, so that no second thread pool exists.
void use_thread_pool(uintptr_t torch_parallel_for);

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
void run_on_pool(int64_t count, int64_t grain_size, RangeFunction function, void* context);

// Calls body(begin, end) on disjoint ranges that cover [0, count); one call if count <= grain_size.
template <class Body>
void parallel_for(int64_t count, int64_t grain_size, Body body) {
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  run_on_pool(count, grain_size, call, &body);
}

// This thread's scratch memory, aligned to 64 bytes, valid until its next call.
float* get_thread_scratch(int64_t count);

// A separate buffer with the same guarantees, which the calling thread shares with its workers.
float* get_shared_scratch(int64_t count);

// Throws std::out_of_range, which pybind11 converts to IndexError.
[[noreturn]] void throw_index_error(const char* name, int64_t index, int64_t vocab_size);

}  // namespace conmt
