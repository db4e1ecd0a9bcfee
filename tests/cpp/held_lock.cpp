// Preloaded, it stops a background thread that has just taken one of Python's locks, until the program lets it go.
#include <dlfcn.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>

namespace {

enum State { kIdle, kArmed, kHeld };
std::atomic<State> state = kIdle;

int take(const char* function, sem_t* lock) {
  const int result = reinterpret_cast<int (*)(sem_t*)>(dlsym(RTLD_NEXT, function))(lock);
  State expected = kArmed;
  if (result == 0 && gettid() != getpid() && state.compare_exchange_strong(expected, kHeld)) {
    for (int waited_ms = 0; state == kHeld && waited_ms < 60'000; ++waited_ms) usleep(1000);
  }
  return result;
}

}  // namespace

extern "C" {
int sem_wait(sem_t* lock) { return take("sem_wait", lock); }
int sem_trywait(sem_t* lock) noexcept { return take("sem_trywait", lock); }

void hold_next_lock() { state = kArmed; }
int is_lock_held() { return state == kHeld ? 1 : 0; }
void let_lock_go() { state = kIdle; }
}
