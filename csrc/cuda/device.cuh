// The GPU intrinsics that the kernels use. emulator.h defines the same names on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <mma.h>

#include <stdexcept>
#include <string>

#undef NDEBUG  // an invalid label must stop the kernel in a release build too
#include <assert.h>

#include "launch.h"

#define CONMT_DEVICE __device__ __forceinline__
#define CONMT_DEVICE_CHECK(condition, message) assert((condition) && message)

namespace conmt {
namespace {

namespace wmma = nvcuda::wmma;

// Some kernels need fewer registers from sm_90 on, and request more resident blocks there.
#if __CUDA_ARCH__ >= 900
constexpr bool kIsSm90OrLater = true;
#else
constexpr bool kIsSm90OrLater = false;
#endif

// The tensor-core type of an element, or void if this architecture does not support it.
template <class T>
struct TensorCoreElement {
  using Type = void;
};
template <>
struct TensorCoreElement<Float16> {
  using Type = __half;
};
#if __CUDA_ARCH__ >= 800
template <>
struct TensorCoreElement<BFloat16> {
  using Type = __nv_bfloat16;
};
#endif

CONMT_DEVICE float widen(BFloat16 value) { return __uint_as_float(uint32_t(value.bits) << 16); }
CONMT_DEVICE float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
CONMT_DEVICE void narrow(float value, BFloat16& to) {
  to.bits = __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
}
CONMT_DEVICE void narrow(float value, Float16& to) {
  to.bits = __half_as_ushort(__float2half_rn(value));
}

// Two values as one word, the first in its low half. From sm_80 on it is one instruction.
CONMT_DEVICE uint32_t narrow_pair(float first, float second, BFloat16) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t(pair.y) << 16;
}
CONMT_DEVICE uint32_t narrow_pair(float first, float second, Float16) {
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | uint32_t(pair.y) << 16;
}

// One instruction, within 2 ulp. Subnormal results are 0, as on the CPU.
CONMT_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

CONMT_DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

// The value held by the lane whose number differs from this one's in the bits of `mask`.
template <class T>
CONMT_DEVICE T shuffle_xor(T value, int mask) {
  float words[sizeof(T) / sizeof(float)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (float& word : words) word = __shfl_xor_sync(0xffffffff, word, mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The value held by `lane` of this warp.
template <class T>
CONMT_DEVICE T shuffle_from(T value, int lane) {
  float words[sizeof(T) / sizeof(float)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (float& word : words) word = __shfl_sync(0xffffffff, word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Loads a WMMA operand from shared memory.
template <class Fragment, class Element>
CONMT_DEVICE void load_shared_matrix(Fragment& fragment, const Element* origin, unsigned stride) {
  wmma::load_matrix_sync(fragment, origin, stride);
}

#if __CUDA_ARCH__ >= 800
// For bf16, nvcc does not infer the address space, and emits 32-bit generic loads for one ldmatrix.
#define CONMT_SHARED_BF16_LOAD(operand, layout)                                                \
  CONMT_DEVICE void load_shared_matrix(                                                        \
      wmma::fragment<wmma::matrix_##operand, 16, 16, 16, __nv_bfloat16, wmma::layout##_major>& \
          fragment,                                                                            \
      const __nv_bfloat16* origin, unsigned stride) {                                          \
    uint32_t* words = reinterpret_cast<uint32_t*>(fragment.x);                                 \
    asm volatile("wmma.load." #operand ".sync.aligned." #layout                                \
                 ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"                          \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])              \
                 : "r"(uint32_t(__cvta_generic_to_shared(origin))), "r"(stride)                \
                 : "memory");                                                                  \
  }
CONMT_SHARED_BF16_LOAD(a, row)
CONMT_SHARED_BF16_LOAD(a, col)
CONMT_SHARED_BF16_LOAD(b, row)
CONMT_SHARED_BF16_LOAD(b, col)
#endif

// The instructions of warp_fragments.cuh. Below sm_80 they trap, and `has_warp_mma` is false.
#if __CUDA_ARCH__ >= 800
#define CONMT_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define CONMT_SM80_ASM(...) __trap()
#endif

// sums += left @ right, with each operand spread over the warp as PTX's mma.m16n8k16 defines.
#define CONMT_MULTIPLY_ADD(Element, type)                                                       \
  CONMT_DEVICE void multiply_add_16x8x16(float (&sums)[4], const uint32_t (&left)[4],           \
                                         const uint32_t (&right)[2], Element) {                 \
    CONMT_SM80_ASM(                                                                             \
        "mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                  \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]), \
        "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(left[0]), "r"(left[1]), "r"(left[2]), \
        "r"(left[3]), "r"(right[0]), "r"(right[1]));                                            \
  }
CONMT_MULTIPLY_ADD(BFloat16, "bf16")
CONMT_MULTIPLY_ADD(Float16, "f16")

// Transposes an 8 x 8 matrix of 16-bit elements, whose row r is in lanes 4 * r to 4 * r + 3.
CONMT_DEVICE uint32_t transpose_8x8(uint32_t pair) {
  CONMT_SM80_ASM("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// One instruction. nvcc splits a copy of 16 bytes into four stores if they hold fp32 results.
CONMT_DEVICE void store_16_bytes(void* to, const uint32_t* words) {
  __stwb(static_cast<uint4*>(to), make_uint4(words[0], words[1], words[2], words[3]));
}

template <class T>
CONMT_DEVICE T* check_alignment(T* pointer) {
  return pointer;
}

// The `shared_bytes` of the launch.
CONMT_DEVICE void* get_dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

void check_status(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA kernel failed: ") + cudaGetErrorString(status));
  }
}

int get_max_shared_bytes(int device) {
  int bytes;
  check_status(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

__global__ void empty_kernel() {}

// Whether the code that runs on `device` was compiled for sm_80 or up. Older PTX also runs there.
bool has_warp_mma(int device) {
  cudaFuncAttributes attributes;
  check_status(cudaSetDevice(device));
  check_status(cudaFuncGetAttributes(&attributes, empty_kernel));
  return attributes.ptxVersion >= 80;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, Arguments... arguments) {
  if (grid.block_count == 0) return;
  check_status(cudaSetDevice(stream.device));  // the caller restores torch's current device
  if (grid.shared_bytes) {
    // Always the same limit, so that no later launch lowers it under a captured graph.
    const int limit = get_max_shared_bytes(stream.device) - kStaticSharedBytes;
    check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  const auto handle = reinterpret_cast<cudaStream_t>(stream.handle);
  kernel<<<grid.block_count, grid.thread_count, grid.shared_bytes, handle>>>(arguments...);
  check_status(cudaGetLastError());
}

template <class Kernel>
const char* get_kernel_error(Kernel kernel, int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace
}  // namespace conmt
