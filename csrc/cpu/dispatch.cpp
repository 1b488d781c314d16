#include <vector>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace conmt {

extern const CpuKernels baseline, avx2, avx512, avx512_bf16;

const CpuKernels* const* list_supported_builds() {
  static const auto supported = [] {
    std::vector<const CpuKernels*> builds;
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
    if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
      if (HAS("avx512bf16")) builds.push_back(&avx512_bf16);
      builds.push_back(&avx512);
    }
    if (HAS("avx2") && HAS("fma")) builds.push_back(&avx2);  // all of these have F16C too
#endif
    builds.push_back(&baseline);  // SSE2 or NEON
    builds.push_back(nullptr);
    return builds;
  }();
  return supported.data();
}

bool has_amx() {
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
#else
  return false;
#endif
}

}  // namespace conmt
