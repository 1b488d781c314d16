// Coroutines on the host, for the emulator.
#pragma once

#include <ucontext.h>

#include <memory>

namespace conmt {
namespace {

class Coroutine {
 public:
  // Represents the calling context.
  Coroutine() = default;

  // It starts at the first switch to it. `entry` must never return.
  explicit Coroutine(void (*entry)()) : stack(new char[kStackBytes]) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack.get();
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, entry, 0);
  }

  // Call it on the running coroutine.
  __attribute__((noinline)) void switch_to(Coroutine& next) {
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
    // `swapcontext` makes a system call, which would be nearly all of the emulator's time.
    has_started = true;
    if (__builtin_setjmp(jump_buffer) == 0) next.resume();
#else
    swapcontext(&context, &next.context);
#endif
  }

 private:
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
  __attribute__((noinline)) void resume() {
    if (!has_started) setcontext(&context);
    __builtin_longjmp(jump_buffer, 1);
  }

  void* jump_buffer[5];
  bool has_started = false;
#endif

  static constexpr size_t kStackBytes = 64 << 10;
  std::unique_ptr<char[]> stack;
  ucontext_t context;
};

}  // namespace
}  // namespace conmt
