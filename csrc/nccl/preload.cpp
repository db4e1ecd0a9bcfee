// The library that `yali run` preloads into every process. It leads a program's calls of NCCL to the engine, whether
// they are linked or found with dlsym, and tells the engine which NCCL they were meant for.
//
// It needs only the C library, and loads the engine at the first such call.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "interface.hpp"

#define YALI_EXPORT extern "C" __attribute__((visibility("default")))

namespace yali_nccl {
namespace {

using Dlsym = void* (*)(void*, const char*);

Dlsym system_dlsym() {
  static std::atomic<Dlsym> found;
  // It has the first version if glibc is recent, and otherwise its architecture's oldest.
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (found == nullptr) found = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", version));
  }
  return found;
}

/// That of a library that is preloaded after this one, or else the system's.
Dlsym next_dlsym() {
  static std::atomic<Dlsym> found;
  if (found == nullptr) found = reinterpret_cast<Dlsym>(system_dlsym()(RTLD_NEXT, "dlsym"));
  return found;
}

struct Addresses {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool hold(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - begin < end - begin;
  }
};

/// The executable or library that holds an address.
struct Object {
  explicit Object(const void* address) : inside(address) {
    if (address != nullptr) dl_iterate_phdr(visit, this);
  }

  /// For dlsym, which then searches it and what it is linked to. It can no longer be unloaded.
  [[nodiscard]] void* pin() const { return info.dlpi_name == nullptr ? nullptr : dlopen(info.dlpi_name, kIfLoaded); }

  [[nodiscard]] bool has_text(const char* text) const {
    for (int index = 0; index < info.dlpi_phnum; ++index) {
      const auto& segment = info.dlpi_phdr[index];
      const auto* start = reinterpret_cast<const void*>(info.dlpi_addr + segment.p_vaddr);  // NOLINT(*-int-to-ptr)
      if (segment.p_type == PT_LOAD && (segment.p_flags & (PF_R | PF_W)) == PF_R &&
          memmem(start, segment.p_filesz, text, std::strlen(text)) != nullptr)
        return true;
    }
    return false;
  }

  static int visit(dl_phdr_info* candidate, std::size_t /*size*/, void* self) {
    std::uintptr_t low = UINTPTR_MAX;
    std::uintptr_t high = 0;
    for (int index = 0; index < candidate->dlpi_phnum; ++index) {
      const auto& segment = candidate->dlpi_phdr[index];
      if (segment.p_type != PT_LOAD) continue;
      if (low == UINTPTR_MAX) low = candidate->dlpi_addr + segment.p_vaddr;  // they ascend
      high = candidate->dlpi_addr + segment.p_vaddr + segment.p_memsz;
    }
    auto& object = *static_cast<Object*>(self);
    if (low >= high || !Addresses{low, high}.hold(object.inside)) return 0;
    object.info = *candidate;
    object.addresses = {low, high};
    return 1;
  }

  static constexpr int kIfLoaded = RTLD_LAZY | RTLD_NOLOAD;

  const void* inside;
  Addresses addresses;
  dl_phdr_info info{};
};

Object own_object() { return Object(reinterpret_cast<const void*>(&own_object)); }

/// What dlsym would find if Yali were not there.
void* find_past_yali(void* scope, const char* name) {
  void* found = system_dlsym()(scope, name);
  return own_object().addresses.hold(found) ? system_dlsym()(RTLD_NEXT, name) : found;
}

/// Where the dynamic linker would find the name for code at `caller`.
void* scope_of(const void* caller, const char* name) {
  void* own = system_dlsym()(RTLD_NEXT, name) == nullptr ? Object(caller).pin() : nullptr;
  return own != nullptr ? own : RTLD_NEXT;
}

std::atomic<const Engine*> loaded_engine;

/// Null if it cannot be loaded, which leaves this process on NCCL. Its peers see that and stay there too.
const Engine* engine() {
  static std::atomic<bool> has_failed;
  if (loaded_engine != nullptr || has_failed) return loaded_engine;
  void* library = dlopen("$ORIGIN/libyali_engine.so", RTLD_NOW | RTLD_NODELETE);
  if (library != nullptr)
    return loaded_engine = static_cast<const Engine*>(system_dlsym()(library, "yali_nccl_engine"));
  if (!has_failed.exchange(true))
    std::fprintf(stderr, "yali: warning: this process runs on NCCL, because Yali does not load: %s\n", dlerror());
  return nullptr;
}

/// A process can hold several, such as PyTorch's and one that a server names by its path.
struct Nccl {
  Library functions{};
  Addresses addresses;
};

constexpr int kMostNccls = 4;
constinit Nccl nccls[kMostNccls];  // another library's constructor may call dlsym before this one's would run
std::atomic<int> nccl_count;
std::atomic<bool> was_called[kMostNccls];  // by the program, through Yali

const Nccl* nccl_at(const void* address) {
  for (int slot = 0; slot < nccl_count; ++slot) {
    if (nccls[slot].addresses.hold(address)) return &nccls[slot];
  }
  return nullptr;
}

/// Null if the scope has none, or there are too many.
const Nccl* nccl_in(void* scope) {
  const void* landmark = system_dlsym()(scope, "ncclGetVersion");
  if (landmark == nullptr) return nullptr;
  if (const Nccl* known = nccl_at(landmark)) return known;
  const Object object(landmark);
  static_cast<void>(object.pin());
  Nccl found{{}, object.addresses};
#define YALI_NCCL_FIND(result, name, parameters, arguments) \
  found.functions.name = reinterpret_cast<decltype(Library::name)>(find_past_yali(scope, "nccl" #name));
  YALI_NCCL_FUNCTIONS(YALI_NCCL_FIND)
  YALI_NCCL_QUERIES(YALI_NCCL_FIND)

  // Only now, because the caller may hold the dynamic linker's own lock.
  static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&adding);
  if (nccl_at(landmark) == nullptr && nccl_count < kMostNccls) {
    nccls[nccl_count] = found;
    ++nccl_count;
  }
  pthread_mutex_unlock(&adding);
  return nccl_at(landmark);
}

const Library& stand_ins(const Nccl& nccl) {
  if (!was_called[&nccl - nccls]) was_called[&nccl - nccls] = true;
  const Engine* loaded = engine();
  return loaded != nullptr ? loaded->enter(nccl.functions) : nccl.functions;
}

/// What a thread has last looked up for the code of one library.
template <class T>
struct PerCaller {
  Addresses callers;
  T found = nullptr;

  template <class Find>
  T get(const void* caller, Find find) {
    if (found == nullptr || !callers.hold(caller)) *this = {Object(caller).addresses, find()};
    return found;
  }
};

/// After a tail call, the caller is not the code that is linked to the library.
void* loaded_library(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (void* library = dlopen(name, Object::kIfLoaded)) return library;
  }
  return RTLD_NEXT;
}

const Nccl* nccl_linked_to(const void* caller) {
  thread_local PerCaller<const Nccl*> latest;
  return latest.get(caller, [&] {
    const Nccl* nccl = nccl_in(scope_of(caller, "ncclGetVersion"));
    return nccl != nullptr ? nccl : nccl_in(loaded_library({"libnccl.so.2"}));
  });
}

/// For a call that the dynamic linker has bound to Yali. Null if the program has no NCCL with that function.
template <class Function>
Function* linked(Function* Library::*function, const char* name, const void* caller) {
  const Nccl* nccl = nccl_at(caller) == nullptr ? nccl_linked_to(caller) : nullptr;
  if (const Nccl* inner = nccl_at(caller)) return inner->functions.*function;  // NCCL calls its own interface too
  if (nccl != nullptr && nccl->functions.*function != nullptr) return stand_ins(*nccl).*function;
  std::fprintf(stderr, "yali: the program has called %s, but has loaded no NCCL that has it\n", name);
  return nullptr;
}

Result absent(Result /*kind*/) { return kSystemError; }
const char* absent(const char* /*kind*/) { return "yali: the program has loaded no NCCL"; }

// NOLINTBEGIN(bugprone-macro-parentheses)

/// What dlsym hands out. Each NCCL has its own set, since nothing else in a call says which one it is for.
template <int kSlot>
struct Entries {
#define YALI_NCCL_ENTRY(result, name, parameters, arguments) \
  static result name parameters { return stand_ins(nccls[kSlot]).name arguments; }
  YALI_NCCL_FUNCTIONS(YALI_NCCL_ENTRY)

  static void* find(const Nccl* nccl, const char* wanted) {
    if constexpr (kSlot + 1 < kMostNccls) {
      if (nccl != &nccls[kSlot]) return Entries<kSlot + 1>::find(nccl, wanted);
    }
#define YALI_NCCL_MATCH(result, name, parameters, arguments) \
  if (std::strcmp(wanted, "nccl" #name) == 0) return reinterpret_cast<void*>(name);
    YALI_NCCL_FUNCTIONS(YALI_NCCL_MATCH)
    return nullptr;
  }
};

/// Takes the place of dlsym for the names that Yali exports, so that they are found only where they would be anyway.
void* find_stand_in(void* handle, const char* name) {
  void* scope = handle == RTLD_DEFAULT ? scope_of(__builtin_return_address(0), name) : handle;
  const Nccl* nccl = name[0] == 'n' ? nccl_in(scope) : nullptr;
  void* found = find_past_yali(scope, name);  // last, since it decides what dlerror() says
  return found != nullptr && nccl != nullptr ? Entries<0>::find(nccl, name) : found;
}

/// Every NCCL looks this up as it sets up its first communicator, even one that Yali cannot see otherwise.
void warn_of_hidden_nccl(const char* name, const void* caller) {
  if (std::strcmp(name, "nvmlDeviceGetNvLinkCapability") != 0) return;
  if (const Nccl* nccl = nccl_at(caller); nccl != nullptr && was_called[nccl - nccls]) return;
  const Object object(caller);
  if (!object.has_text("NCCL_SOCKET_FAMILY")) return;
  std::fprintf(stderr,
               "yali: warning: the NCCL in %s runs without Yali. It is linked statically, or called past the dynamic "
               "linker. Use a build that links to libnccl.so.2\n",
               object.info.dlpi_name[0] == '\0' ? "the program" : object.info.dlpi_name);
}

__attribute__((noinline)) Dlsym dlsym_for(void* handle, const char* name, const void* caller) {
  warn_of_hidden_nccl(name, caller);
  const bool is_exported = std::strcmp(name, "cudaFree") == 0 ||
                           (std::strncmp(name, "nccl", 4) == 0 && Entries<0>::find(nccls, name) != nullptr);
  return is_exported && handle != RTLD_NEXT ? find_stand_in : next_dlsym();
}

}  // namespace

#define YALI_NCCL_EXPORT(result, name, parameters, arguments)                           \
  YALI_EXPORT result nccl##name parameters {                                            \
    auto* function = linked(&Library::name, "nccl" #name, __builtin_return_address(0)); \
    return function != nullptr ? function arguments : absent(static_cast<result>(0));   \
  }
YALI_NCCL_FUNCTIONS(YALI_NCCL_EXPORT)  // NOLINT(modernize-use-nullptr)

// NOLINTEND(bugprone-macro-parentheses)

/// It must end in a tail call: dlsym tells from its return address where RTLD_NEXT and RTLD_DEFAULT lead.
YALI_EXPORT void* dlsym(void* handle, const char* name) noexcept {
  return dlsym_for(handle, name, __builtin_return_address(0))(handle, name);
}

/// An allocator that frees its cache needs the memory at once, and not when the peers have got round to unmapping it.
YALI_EXPORT int cudaFree(void* allocation) {
  thread_local PerCaller<void*> latest;
  const void* caller = __builtin_return_address(0);
  void* next = latest.get(caller, [&] {
    void* found = find_past_yali(scope_of(caller, "cudaFree"), "cudaFree");
    if (found == nullptr)
      found = find_past_yali(loaded_library({"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"}), "cudaFree");
    static_cast<void>(Object(found).pin());
    return found;
  });
  if (const Engine* loaded = loaded_engine) loaded->before_free(allocation);
  constexpr int kInitializationError = 3;
  return next != nullptr ? reinterpret_cast<int (*)(void*)>(next)(allocation) : kInitializationError;
}

}  // namespace yali_nccl
