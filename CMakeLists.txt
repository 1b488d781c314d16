cmake_minimum_required(VERSION 3.25)
project(conmt_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-braces;-fno-math-errno>")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation could move code between the instruction sets' builds.
pybind11_add_module(_native NO_EXTRAS
  csrc/bindings/module.cpp csrc/align/align.cpp csrc/cpu/dispatch.cpp csrc/cpu/runtime.cpp)

function(add_simd_build name)
  add_library(${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${name} PRIVATE CONMT_SIMD=${name})
  # GCC 12 takes the "undefined" operands of its own AVX-512 headers for uninitialised values.
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN}
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_simd_build(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_simd_build(avx2 ${avx2})
  add_simd_build(avx512 ${avx512})
  add_simd_build(avx512_bf16 ${avx512} -mavx512bf16)
endif()

include(CheckSymbolExists)
check_symbol_exists(makecontext ucontext.h HAS_COROUTINES)
if(HAS_COROUTINES AND LINUX)
  target_sources(_native PRIVATE csrc/cuda/emulated.cpp)
  set_source_files_properties(csrc/cuda/emulated.cpp PROPERTIES
    COMPILE_OPTIONS "-fno-strict-aliasing;-Wno-unknown-pragmas")
  target_compile_definitions(_native PRIVATE CONMT_HAS_EMULATOR)
  option(CONMT_RACE_CHECKER "Check the emulated kernels for data races" OFF)
  if(CONMT_RACE_CHECKER)
    target_sources(_native PRIVATE csrc/cuda/race_checker.cpp)
    target_compile_definitions(_native PRIVATE CONMT_RACE_CHECKER)
    set_property(SOURCE csrc/cuda/emulated.cpp APPEND PROPERTY COMPILE_OPTIONS -g -fsanitize=thread)
  endif()
endif()

option(CONMT_CUDA "Build the CUDA kernels if nvcc is found" ON)
if(CONMT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CONMT_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  # TORCH_CUDA_ARCH_LIST holds entries such as 8.0 and 9.0+PTX.
  string(REGEX MATCHALL "[0-9]+\\.[0-9]a?(\\+PTX)?" architectures "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT architectures)
    if(NOT "$ENV{TORCH_CUDA_ARCH_LIST}" STREQUAL "")
      message(FATAL_ERROR "Write TORCH_CUDA_ARCH_LIST in numbers, such as \"7.0;9.0+PTX\"")
    endif()
    set(architectures 7.5 8.0 9.0+PTX)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
      list(PREPEND architectures 7.0)
    endif()
  endif()
  list(TRANSFORM architectures REPLACE "\\." "")
  # NVIDIA's containers list every GPU. Those before the V100, or unknown to this nvcc, are left out.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE supported)
  string(REGEX MATCHALL "[7-9][0-9]|[1-9][0-9][0-9]" supported "${supported}")
  list(JOIN supported "|" supported_pattern)
  list(FILTER architectures INCLUDE REGEX "^(${supported_pattern})a?(\\+PTX)?$")
  if(NOT architectures)
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST ($ENV{TORCH_CUDA_ARCH_LIST}) names no GPU that both "
      "the kernels and nvcc ${CMAKE_CUDA_COMPILER_VERSION} support; a V100 (7.0) needs nvcc 12")
  endif()
  list(TRANSFORM architectures APPEND "-real" REGEX "^[0-9a]+$")
  list(TRANSFORM architectures REPLACE "\\+PTX" "")
  message(STATUS "CUDA architectures: ${architectures}")
  target_sources(_native PRIVATE csrc/cuda/kernels.cu)
  set_target_properties(_native PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(_native PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;-Wno-deprecated-gpu-targets>")
  target_compile_definitions(_native PRIVATE CONMT_HAS_GPU)
endif()
