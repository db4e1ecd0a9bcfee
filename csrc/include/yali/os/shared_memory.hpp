// Host memory that other processes of the same user can map.
//
// It is a memfd, which has no name in any file system: it cannot outlive the job, and does not count
// against a container's small /dev/shm. A peer opens it through /proc, where the kernel checks access.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <memory>
#include <system_error>
#include <utility>

#include "yali/core/call.hpp"

namespace yali::detail {

/// The process has run into one of its own limits, which says nothing about its peers.
struct LimitError : SetupError {
  using SetupError::SetupError;
};

inline std::size_t limit_on(decltype(RLIMIT_NOFILE) resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

[[noreturn]] inline void throw_system_error(const std::string& context, int error = errno) {
  const std::string message = join(context, ": ", std::generic_category().message(error));
  if (error == EMFILE)
    throw LimitError(join(message, ". The limit on open files is ", limit_on(RLIMIT_NOFILE), ": raise `ulimit -n`"));
  if (error == EFBIG) {
    throw LimitError(join(message, ". The limit on file size is ", limit_on(RLIMIT_FSIZE),
                          " bytes, and shared memory counts as a file: raise `ulimit -f`"));
  }
  throw SetupError(message);
}

inline std::uint64_t random_token() {
  std::uint64_t token = 0;
  if (getentropy(&token, sizeof(token)) != 0) throw_system_error("cannot draw a random number");
  return token;
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

struct Unmap {
  std::size_t bytes;
  void operator()(std::byte* at) const { munmap(at, bytes); }
};
using HostMapping = std::unique_ptr<std::byte, Unmap>;

/// Zeroed memory. Peers can map it while this object lives, and their mappings keep it alive afterwards.
class SharedMemory {
 public:
  static constexpr const char* kPrefix = "yali-";

  struct Handle {
    int descriptor;
    std::uint64_t token;  // part of the memfd's name: a pid from another PID namespace may be a stranger's here
  };

  explicit SharedMemory(std::size_t bytes = 0) : file_(memfd_create(name(token_).c_str(), MFD_CLOEXEC)) {
    if (file_.number() < 0) throw_system_error("cannot create shared memory");
    allocate(file_, {0, bytes});
  }

  [[nodiscard]] Handle handle() const { return {file_.number(), token_}; }

  /// The path to open. `owner` is a folder of /proc.
  static std::string locate(const std::string& owner, const Handle& handle) {
    std::string path = join("/proc/", owner, "/fd/", handle.descriptor);
    std::error_code error;
    const std::string target = std::filesystem::read_symlink(path, error).string();
    if (error) throw SetupError(join(path, ": ", error.message()));
    if (!target.starts_with("/memfd:" + name(handle.token))) throw SetupError(path + " belongs to another process");
    return path;
  }

  /// The memory grows to hold `allocated`; only allocated parts may be touched.
  static HostMapping map(const std::string& owner, const Handle& handle, std::size_t bytes,
                         std::initializer_list<Range> allocated) {
    const std::string path = locate(owner, handle);
    const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (file.number() < 0) throw_system_error(path);
    for (const Range range : allocated) allocate(file, range);
    void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
    if (at == MAP_FAILED) throw_system_error(join("cannot map ", bytes, " bytes of shared memory"));
    return {static_cast<std::byte*>(at), Unmap{bytes}};
  }

 private:
  static std::string name(std::uint64_t token) { return join(kPrefix, token); }

  /// Reserving the pages makes a shortage an error here, and not a SIGBUS later.
  static void allocate(const Descriptor& file, Range range) {
    // Past the limit on file size, the kernel would end the process with SIGXFSZ.
    int error = range.bytes == 0 ? 0 : range.offset + range.bytes > limit_on(RLIMIT_FSIZE) ? EFBIG : EINTR;
    while (error == EINTR) {
      error = posix_fallocate(file.number(), static_cast<off_t>(range.offset), static_cast<off_t>(range.bytes));
    }
    if (error != 0) throw_system_error(join("cannot allocate ", range.bytes, " bytes of shared memory"), error);
  }

  std::uint64_t token_ = random_token();
  Descriptor file_;
};

}  // namespace yali::detail
