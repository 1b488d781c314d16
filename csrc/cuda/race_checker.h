// Finds data races in the emulated kernels, which their fixed thread order would hide. The calls do
// nothing unless CONMT_RACE_CHECKER is defined, as scripts/race_check.sh arranges.
#pragma once

#include <stddef.h>

namespace conmt::race_checker {

struct ThreadState {
  int block, thread;
  int barrier_count;  // that the block has passed
  const void* stack_top;
};

#ifdef CONMT_RACE_CHECKER
void begin_launch(const void* dynamic_shared_memory, size_t byte_count);
// Throws if the launch had a race.
void end_launch();
// Accesses between these two calls are attributed to the thread.
void resume_thread(ThreadState state);
void suspend_thread();
#else
inline void begin_launch(const void*, size_t) {}
inline void end_launch() {}
inline void resume_thread(ThreadState) {}
inline void suspend_thread() {}
#endif

}  // namespace conmt::race_checker
