// device.cuh's names on the host, so that tests run the same kernels without a GPU.
//
// Each CUDA thread is a coroutine. A warp runs as far as it can before the next one starts, so most
// missing barriers give a wrong result; race_checker.h finds the others. A misaligned vectorized
// access, or threads that diverge at a barrier or a shuffle, stop the launch with an error.
#pragma once

#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "../cpu/simd.h"
#include "coroutine.h"
#include "launch.h"
#include "race_checker.h"

#define __global__
#ifdef CONMT_RACE_CHECKER
#define __shared__ static
#else
#define __shared__ static thread_local
#endif
#define __launch_bounds__(...)
#define CONMT_DEVICE inline
#define CONMT_DEVICE_CHECK(condition, message) \
  if (!(condition)) running_block->fail(message)

namespace conmt {
namespace {

struct Index {
  unsigned x;
};
thread_local Index threadIdx, blockIdx, blockDim, gridDim;

class Block;
thread_local Block* running_block;

class Block {
 public:
  enum State { kReady, kAtShuffle, kAtBarrier, kDone };

  Block(unsigned size, std::function<void()> body) : size(size), body(std::move(body)) {
    while (threads.size() < size) threads.emplace_back();
  }

  void run() {
    running_block = this;
    try {
      for (State state = kReady; state != kDone; ++barrier_count) {
        state = run_warp(0);
        for (unsigned first = 32; first < size; first += 32) {
          if (run_warp(first) != state) throw std::logic_error("warps diverge at a barrier");
        }
      }
    } catch (...) {
      threads.clear();  // some are in the middle of the kernel
      throw;
    }
  }

  void wait_at_barrier() {
    race_checker::suspend_thread();
    wait(kAtBarrier);
    resume_tracking();
  }

  void fail(const char* message) {
    race_checker::suspend_thread();
    failure = message;
    wait(kDone);
  }

  // Publishes this lane's `value`. Returns a function from a lane of the warp to that lane's value.
  // It is double-buffered, because a lane may publish again before another has read.
  template <class T>
  auto exchange(T value) {
    static_assert(sizeof value <= sizeof Thread::shuffle_buffers[0]);
    race_checker::suspend_thread();
    const unsigned self = threadIdx.x, buffer_index = threads[self].shuffle_count++ % 2;
    memcpy(threads[self].shuffle_buffers[buffer_index], &value, sizeof value);
    wait(kAtShuffle);
    resume_tracking();
    return [=](unsigned lane) {
      return read<T>(threads[self / 32 * 32 + lane].shuffle_buffers[buffer_index]);
    };
  }

 private:
  void wait(State state) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    thread.coroutine.switch_to(scheduler);
  }

  void resume_tracking() const {
    race_checker::resume_thread(
        {int(blockIdx.x), int(threadIdx.x), barrier_count, threads[threadIdx.x].stack_top});
  }

  // It runs one block's kernel after another.
  struct Thread {
    Coroutine coroutine{[] {
      while (true) {
        threads[threadIdx.x].shuffle_count = 0;
        threads[threadIdx.x].stack_top = __builtin_frame_address(0);
        running_block->resume_tracking();
        running_block->body();
        race_checker::suspend_thread();
        running_block->wait(kDone);
      }
    }};
    State state;
    unsigned shuffle_count;
    const void* stack_top;
    char shuffle_buffers[2][64];
  };

  State run_warp(unsigned first) {
    do {
      for (unsigned lane = first; lane < first + 32; ++lane) {
        threadIdx.x = lane;
        scheduler.switch_to(threads[lane].coroutine);
        if (failure) throw std::out_of_range(failure);
        if (threads[lane].state != threads[first].state) throw std::logic_error("lanes diverge");
      }
    } while (threads[first].state == kAtShuffle);
    return threads[first].state;
  }

  static inline thread_local std::deque<Thread> threads;
  unsigned size;
  std::function<void()> body;
  Coroutine scheduler;
  int barrier_count = 0;
  const char* failure = nullptr;
};

inline void __syncthreads() { running_block->wait_at_barrier(); }

template <class T>
T shuffle_from(T value, int lane) {
  return running_block->exchange(value)(lane);
}

template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle_from(value, threadIdx.x % 32 ^ mask);
}

inline void store_16_bytes(void* to, const uint32_t* words) { memcpy(to, words, 16); }

template <class T>
T* check_alignment(T* pointer) {
  CONMT_DEVICE_CHECK(uintptr_t(pointer) % alignof(T) == 0, "misaligned address");
  return pointer;
}

inline float widen(BFloat16 value) { return load(&value, 1)[0]; }
inline float widen(Float16 value) { return load(&value, 1)[0]; }
inline void narrow(float value, BFloat16& to) { store(&to, splat(value), 1); }
inline void narrow(float value, Float16& to) { store(&to, splat(value), 1); }
template <class T>
uint32_t narrow_pair(float first, float second, T) {
  T pair[2];
  narrow(first, pair[0]);
  narrow(second, pair[1]);
  return read<uint32_t>(pair);
}
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

// Turing's limit, the smallest among the supported GPUs.
int get_max_shared_bytes(int) { return 64 << 10; }

thread_local std::vector<max_align_t> shared_memory;
inline void* get_dynamic_shared_memory() { return shared_memory.data(); }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream, Arguments... arguments) {
  if (grid.thread_count > 1024 || grid.thread_count % 32 != 0)
    throw std::logic_error("grid.thread_count must be a multiple of 32, at most 1024");
  if (grid.shared_bytes + kStaticSharedBytes > get_max_shared_bytes(0))
    throw std::logic_error("grid.shared_bytes exceeds the shared memory limit");
  gridDim.x = grid.block_count;
  blockDim.x = grid.thread_count;
  shared_memory = std::vector<max_align_t>(ceil_div(grid.shared_bytes, sizeof(max_align_t)));
  Block block(grid.thread_count, [&] { kernel(arguments...); });
  race_checker::begin_launch(shared_memory.data(), grid.shared_bytes);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) block.run();
  race_checker::end_launch();
}

template <class Kernel>
const char* get_kernel_error(Kernel, int) {
  return "";
}

}  // namespace
}  // namespace conmt
