// Element types, shared by the CPU and CUDA kernels.
#pragma once

#include <math.h>
#include <stdint.h>

// Forced inlining also stops the linker from sharing a copy between instruction sets.
#ifdef __CUDACC__
#define CONMT_INLINE __host__ __device__ __forceinline__
#else
#define CONMT_INLINE inline __attribute__((always_inline))
#endif

namespace conmt {

// The codes of `DTYPE_CODES` in extension.py.
enum Dtype : int { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

constexpr float kLog2e = 1.44269504088896341f;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the element type that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
CONMT_INLINE auto dispatch_dtype(int64_t dtype, Body&& body) {
  if (dtype == kFloat32) return body(float{});
  if (dtype == kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

CONMT_INLINE int64_t get_min(int64_t a, int64_t b) { return a < b ? a : b; }
CONMT_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CONMT_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace conmt
