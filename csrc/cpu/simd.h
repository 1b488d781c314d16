// Vectors of fp32, as wide as the instruction set of this build allows.
#pragma once

#include <string.h>

#include "../common/types.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE_LAMBDA __attribute__((always_inline))

namespace conmt {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

CONMT_INLINE Floats splat(float value) { return value - Floats{}; }

template <class V>
CONMT_INLINE V read(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
CONMT_INLINE void write(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

CONMT_INLINE Words get_lane_indices() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Words>(kIndices);
}

CONMT_INLINE Floats keep_first_lanes(Floats values, int64_t count, float fill_value) {
  return get_lane_indices() < uint32_t(count) ? values : splat(fill_value);
}

// GCC splits the generic widening into halves, at three times the instructions.
CONMT_INLINE Words widen(Halves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

CONMT_INLINE Floats load(const float* from) { return read<Floats>(from); }
CONMT_INLINE void store(float* to, Floats values) { write(to, values); }

CONMT_INLINE Floats load(const BFloat16* from) { return Floats(widen(read<Halves>(from)) << 16); }

CONMT_INLINE void store(BFloat16* to, Floats values) {
#ifdef __AVX512BF16__
  write(to, _mm512_cvtneps_pbh(values));
#else
  const Words bits = Words(values);
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  write(to, __builtin_convertvector(values == values ? nearest_even : Words{} + 0x7fc0, Halves));
#endif
}

CONMT_INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Words bits = widen(read<Halves>(from));
  const Words magnitude = (bits & 0x7fff) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);  // moves the exponent's bias
  return Floats((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits >> 15 << 31));
#endif
}

CONMT_INLINE void store(Float16* to, Floats values) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = Words(values) & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's digits, rounded, in the lowest bits.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
  Words bits = magnitude < (113u << 23) ? subnormal : normal;
  bits = magnitude >= (143u << 23) ? Words{} + 0x7c00 : bits;
  bits = magnitude > 0x7f800000 ? Words{} + 0x7e00 : bits;
  write(to, __builtin_convertvector(bits | (Words(values) >> 31 << 15), Halves));
#endif
}

// The first `count` elements; the other lanes hold `fill_value`.
template <class T>
CONMT_INLINE Floats load(const T* from, int64_t count, float fill_value = 0) {
  if (count >= kLanes) return load(from);
  T staged[kLanes] = {};
  memcpy(staged, from, count * sizeof(T));
  return keep_first_lanes(load(staged), count, fill_value);
}

template <class T>
CONMT_INLINE void store(T* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  T staged[kLanes];
  store(staged, values);
  memcpy(to, staged, count * sizeof(T));
}

// Calls body(index, count) over [begin, end); count is the constant kLanes except in the tail.
template <class Body>
CONMT_INLINE void for_each_vector(int64_t begin, int64_t end, Body&& body) {
  int64_t index = begin;
  for (; index + kLanes <= end; index += kLanes) body(index, kLanes);
  if (index < end) body(index, end - index);
}

// Writes values(index, lane count) to each to[index], with non-temporal stores where available,
// which avoid reading the old contents.
template <class T, class Values>
CONMT_INLINE void store_nontemporal(T* to, int64_t count, Values values) {
  int64_t index = 0;
#ifdef __AVX2__
  constexpr int kBytes = kLanes * sizeof(T);
  index = get_min(count, -uintptr_t(to) % kBytes / sizeof(T));
  store(to, values(0, index), index);
  for (; index + kLanes <= count; index += kLanes) {
    T staged[kLanes];
    store(staged, values(index, kLanes));
    if constexpr (kBytes == 16)
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + index), read<__m128i>(staged));
    if constexpr (kBytes == 32)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + index), read<__m256i>(staged));
    if constexpr (kBytes == 64)
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to + index), read<__m512i>(staged));
  }
  _mm_sfence();
#endif
  for_each_vector(index, count, [&](int64_t offset, int64_t lanes) INLINE_LAMBDA {
    store(to + offset, values(offset, lanes), lanes);
  });
}

// Returns `b` if `a` is NaN.
CONMT_INLINE Floats get_max(Floats a, Floats b) { return a > b ? a : b; }

#ifdef __AVX512F__
CONMT_INLINE float reduce_sum(Floats values) { return _mm512_reduce_add_ps(values); }
CONMT_INLINE float reduce_max(Floats values) { return _mm512_reduce_max_ps(values); }
#else
CONMT_INLINE float reduce_sum(Floats values) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
  }
  return values[0];
}

CONMT_INLINE float reduce_max(Floats values) {
  float maximum = values[0];
  for (int lane = 1; lane < kLanes; ++lane)
    maximum = values[lane] > maximum ? values[lane] : maximum;
  return maximum;
}
#endif

// Returns a bit mask of the lanes that exceed `threshold`.
CONMT_INLINE uint32_t find_lanes_above(Floats values, float threshold) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, splat(threshold), _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(values > threshold));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= (values[lane] > threshold) << lane;
  return bits;
#endif
}

CONMT_INLINE Floats compute_vector_sqrt(Floats values) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(values);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(values);
#else
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = sqrtf(values[lane]);
  return values;
#endif
}

// 2^x for x <= 0, within 2e-7. NaN stays NaN; what would be subnormal, -inf included, is 0.
CONMT_INLINE Floats compute_exp2(Floats x) {
#ifdef __AVX512F__
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
#endif
  Floats power = fraction * 1.326472724e-3f + 9.671512650e-3f;
  power = power * fraction + 5.550733743e-2f;
  power = power * fraction + 2.402224209e-1f;
  power = power * fraction + 6.931469776e-1f;
  power = power * fraction + 1.0f;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-125), _CMP_NLT_UQ), power,
                                x - fraction);
#else
  return x < -125.0f ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
#endif
}

// Alternates the lanes of a and b, starting at lane kFirst of each.
template <int kFirst, int... kLane>
CONMT_INLINE Floats interleave(Floats a, Floats b) {
  if constexpr (sizeof...(kLane) < kLanes) {
    constexpr int kNext = kFirst + sizeof...(kLane) / 2;
    return interleave<kFirst, kLane..., kNext, kNext + kLanes>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kLane...);
#else
    return __builtin_shuffle(a, b, Words{kLane...});
#endif
  }
}

CONMT_INLINE void transpose(Floats (&tile)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      next[2 * row] = interleave<0>(tile[row], tile[row + kLanes / 2]);
      next[2 * row + 1] = interleave<kLanes / 2>(tile[row], tile[row + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) tile[row] = next[row];
  }
}

}  // namespace
}  // namespace conmt
