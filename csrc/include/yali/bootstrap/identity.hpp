// What a rank tells the others about itself when a group is made.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "yali/config.hpp"
#include "yali/health/process.hpp"
#include "yali/health/tasks.hpp"
#include "yali/memory/shared_memory.hpp"
#include "yali/version.hpp"

namespace yali::detail {

/// The memory that a rank's island mates map. Each piece starts empty.
struct Belongings {
  SharedMemory inbox;        // where peers leave messages; see cpu/messenger.hpp
  SharedMemory directories;  // see zero_copy/directory.hpp
  SharedMemory board;        // the first rank's is the island's
};

struct Identity {
  char version[16];
  char host[72];
  char boot_id[40];
  ino_t pid_namespace;  // 0 if /proc shows another
  uid_t user;
  pid_t pid;
  Cores cores;
  Config config;
  SharedMemory::Handle inbox;
  SharedMemory::Handle directories;
  SharedMemory::Handle board;

  static Identity mine(const Belongings& belongings) {
    Identity me{};
    std::strncpy(me.version, kVersion, sizeof(me.version) - 1);
    gethostname(me.host, sizeof(me.host) - 1);
    if (!std::ifstream("/proc/sys/kernel/random/boot_id").getline(me.boot_id, sizeof(me.boot_id)) && errno == EMFILE)
      throw_system_error("cannot read the machine's boot id");
    me.user = geteuid();
    me.pid = getpid();
    std::error_code error;
    struct stat facts {};
    if (std::filesystem::read_symlink("/proc/self", error) == join(me.pid) && stat("/proc/self/ns/pid", &facts) == 0)
      me.pid_namespace = facts.st_ino;
    me.cores = allowed_cores();
    me.config = Config::from_environment();
    me.inbox = belongings.inbox.handle();
    me.directories = belongings.directories.handle();
    me.board = belongings.board.handle();
    return me;
  }

  /// Only a hint, which containers can falsify either way.
  [[nodiscard]] bool seems_on_machine_of(const Identity& other) const {
    return std::strcmp(boot_id, other.boot_id) == 0;
  }

  /// Whether this process can map that rank's memory. It tries.
  [[nodiscard]] bool is_reachable() const {
    try {
      SharedMemory::map(join(pid), inbox, 1, {});
      return true;
    } catch (const LimitError&) {
      throw;
    } catch (const SetupError&) {
      return false;
    }
  }

  /// Whether this process, which is `me`, can tell that it has.
  [[nodiscard]] bool has_exited(const Identity& me) const {
    return seems_on_machine_of(me) && pid_namespace != 0 && pid_namespace == me.pid_namespace && user == me.user &&
           detail::has_exited(pid);
  }
};

}  // namespace yali::detail
