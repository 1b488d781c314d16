#include "runtime.h"

#include <stdexcept>
#include <string>
#include <vector>

namespace conmt {
namespace {

int32_t (*thread_pool)(int64_t, int64_t, int64_t, RangeFunction, void*) = nullptr;

struct alignas(64) CacheLine {
  float values[16];
};

float* reserve_floats(int64_t float_count, std::vector<CacheLine>& lines) {
  if (lines.size() * 16 <= size_t(float_count)) lines.resize(float_count / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace

void use_thread_pool(uintptr_t torch_parallel_for) {
  thread_pool = reinterpret_cast<decltype(thread_pool)>(torch_parallel_for);
}

void run_on_pool(int64_t count, int64_t grain_size, RangeFunction function, void* context) {
  if (count <= grain_size) return function(0, count, context);
  if (thread_pool(0, count, grain_size, function, context) != 0) {
    throw std::runtime_error("a CPU kernel could not allocate its scratch memory");
  }
}

float* get_thread_scratch(int64_t count) {
  thread_local std::vector<CacheLine> lines;
  return reserve_floats(count, lines);
}

float* get_shared_scratch(int64_t count) {
  thread_local std::vector<CacheLine> lines;
  return reserve_floats(count, lines);
}

void throw_index_error(const char* name, int64_t index, int64_t vocab_size) {
  throw std::out_of_range(std::string(name) + " " + std::to_string(index) +
                          " is outside the vocabulary (vocab_size=" + std::to_string(vocab_size) +
                          ")");
}

}  // namespace conmt
