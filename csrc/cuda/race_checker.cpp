// The emulator is compiled with -fsanitize=thread, which calls a hook before each memory access.
// This file supplies those hooks in place of the sanitizer's library.
//
// Two accesses to a byte, of which one is a write, must come from one thread or be separated by a
// barrier of their common block. A block must also write a byte of shared memory before reading it.
#include "race_checker.h"

#include <dlfcn.h>
#include <stdint.h>

#include <array>
#include <sstream>
#include <stdexcept>
#include <unordered_map>

// The linker's bounds of this library's static variables, which is what __shared__ declares.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace conmt::race_checker {
namespace {

constexpr int kNone = -1, kMultiple = -2;
constexpr uintptr_t kPageBytes = 256;

struct Access {
  int block = kNone, thread = kNone, barrier_count = 0;

  bool is_concurrent_with(const ThreadState& state) const {
    if (block != state.block) return block != kNone;
    return barrier_count == state.barrier_count && thread != state.thread;
  }
};

struct ByteHistory {
  Access write, reads;
};

ThreadState current;
bool is_tracking = false;
uintptr_t dynamic_begin, dynamic_size;
std::unordered_map<uintptr_t, std::array<ByteHistory, kPageBytes>> pages;
std::string first_failure;

// Adds an access to a byte's history. Returns a description of the violation, or null.
const char* update_history(ByteHistory& history, bool is_write, bool is_shared) {
  if (is_shared && history.write.block != current.block) {
    if (!is_write) return "a read of uninitialized";
    history = {};
  }
  if (history.write.is_concurrent_with(current)) return "an access that races with a write to";
  const bool has_concurrent_read = history.reads.is_concurrent_with(current);
  if (is_write) {
    history.write = {current.block, current.thread, current.barrier_count};
    return has_concurrent_read ? "a write that races with a read of" : nullptr;
  }
  const bool is_other_block = has_concurrent_read && history.reads.block != current.block;
  history.reads = {is_other_block ? kMultiple : current.block,
                   has_concurrent_read ? kMultiple : current.thread, current.barrier_count};
  return nullptr;
}

void record_access(const void* pointer, size_t byte_count, bool is_write, const void* instruction) {
  if (!is_tracking || !first_failure.empty()) return;
  if (pointer >= __builtin_frame_address(0) && pointer < current.stack_top) return;
  const uintptr_t begin = uintptr_t(pointer);
  const bool is_shared =
      (pointer >= __bss_start && pointer < _end) || begin - dynamic_begin < dynamic_size;
  ByteHistory* page = nullptr;
  for (uintptr_t address = begin; address < begin + byte_count; ++address) {
    if (!page || address % kPageBytes == 0) page = pages[address / kPageBytes].data();
    const char* failure = update_history(page[address % kPageBytes], is_write, is_shared);
    if (!failure) continue;
    Dl_info library;
    dladdr(instruction, &library);
    std::ostringstream message;
    message << failure << (is_shared ? " shared" : " global") << " memory in block "
            << current.block << ", thread " << current.thread << "; for its source line, run "
            << "addr2line -i -e " << library.dli_fname << " " << std::hex
            << uintptr_t(instruction) - uintptr_t(library.dli_fbase);
    first_failure = message.str();
    return;
  }
}

}  // namespace

void begin_launch(const void* dynamic_shared_memory, size_t byte_count) {
  dynamic_begin = uintptr_t(dynamic_shared_memory);
  dynamic_size = byte_count;
  pages.clear();
  first_failure.clear();
}

void end_launch() {
  if (!first_failure.empty()) throw std::logic_error(first_failure);
}

void resume_thread(ThreadState state) { current = state, is_tracking = true; }
void suspend_thread() { is_tracking = false; }

#define CONMT_HOOK(name, byte_count, is_write, ...)                            \
  extern "C" void __tsan_##name(void* pointer, ##__VA_ARGS__) {                \
    record_access(pointer, byte_count, is_write, __builtin_return_address(0)); \
  }
#define CONMT_HOOKS(size)             \
  CONMT_HOOK(read##size, size, false) \
  CONMT_HOOK(write##size, size, true)
CONMT_HOOKS(1)
CONMT_HOOKS(2)
CONMT_HOOKS(4)
CONMT_HOOKS(8)
CONMT_HOOKS(16)
CONMT_HOOK(read_range, size, false, size_t size)
CONMT_HOOK(write_range, size, true, size_t size)

extern "C" {
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void*, void*) {}
char __tsan_atomic8_load(const volatile char* pointer, int) { return *pointer; }
}

}  // namespace conmt::race_checker
