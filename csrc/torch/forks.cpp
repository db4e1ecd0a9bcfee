// Apart from the other sources, because it needs Python's internal headers.
#include "forks.hpp"

#include <Python.h>
#include <pthread.h>

#if PY_VERSION_HEX < 0x030C0000
#define Py_BUILD_CORE
#undef HAVE_STD_ATOMIC  // C's atomics do not compile as C++, and the fallback has their layout
#undef _PyGC_FINALIZED  // the internal headers define it again
#include <internal/pycore_runtime.h>

void yali_torch::unlock_thread_list_in_forks() {
  pthread_atfork(nullptr, nullptr, [] {
    PyThread_type_lock lock = _PyRuntime.interpreters.mutex;
    if (lock == nullptr) return;               // Python has ended
    PyThread_acquire_lock(lock, NOWAIT_LOCK);  // now it is held, by us or by a thread that the child lacks
    PyThread_release_lock(lock);
  });
}
#else
void yali_torch::unlock_thread_list_in_forks() {}
#endif
