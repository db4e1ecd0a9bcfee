// What a rank tells the others about itself when a group is made.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "yali/core/config.hpp"
#include "yali/core/version.hpp"
#include "yali/os/process.hpp"
#include "yali/os/procfs.hpp"
#include "yali/os/shared_memory.hpp"

namespace yali::detail {

/// The memory that a rank's island mates map. Each piece starts empty.
struct SharedFiles {
  SharedMemory inbox;        // where peers leave messages; see cpu/messenger.hpp
  SharedMemory tables;       // see cuda/memory/handle_table.hpp
  SharedMemory status_page;  // the first rank's is the island's
};

inline std::string read_boot_id() {
  std::string id;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), id) && errno == EMFILE)
    throw_system_error("cannot read the machine's boot id");
  return id;
}

struct RankInfo {
  char version[16];
  char host[72];
  char boot_id[40];
  ino_t pid_namespace;  // 0 if /proc shows another
  uid_t user;
  pid_t pid;
  Cores cores;
  Config config;
  SharedMemory::Handle inbox;
  SharedMemory::Handle tables;
  SharedMemory::Handle status_page;

  static RankInfo mine(const SharedFiles& files, bool is_one_process) {
    RankInfo me{};
    std::strncpy(me.version, kVersion, sizeof(me.version) - 1);
    gethostname(me.host, sizeof(me.host) - 1);
    read_boot_id().copy(me.boot_id, sizeof(me.boot_id) - 1);
    me.user = geteuid();
    me.pid = getpid();
    std::error_code error;
    struct stat status {};
    if (std::filesystem::read_symlink("/proc/self", error) == join(me.pid) && stat("/proc/self/ns/pid", &status) == 0)
      me.pid_namespace = status.st_ino;
    me.cores = allowed_cores();
    me.config = read_config();
    if (is_one_process) {
      // Their calls return only when they have ended, and one thread makes them all.
      me.config.holds_on_failure = false;
      if (me.config.transport == Transport::kBridge) me.config.transport = Transport::kAuto;
    }
    me.inbox = files.inbox.handle();
    me.tables = files.tables.handle();
    me.status_page = files.status_page.handle();
    return me;
  }

  /// Alike for the ranks that seem to be on one machine, and have one label.
  static std::size_t name_machine() {
    return std::hash<std::string>()(join(read_boot_id(), " ", read_variable("YALI_ISLAND")));
  }

  /// Only a hint, which containers can falsify either way.
  [[nodiscard]] bool seems_on_machine_of(const RankInfo& other) const {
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
  [[nodiscard]] bool has_exited(const RankInfo& me) const {
    return seems_on_machine_of(me) && pid_namespace != 0 && pid_namespace == me.pid_namespace && user == me.user &&
           detail::has_exited(pid);
  }
};

}  // namespace yali::detail
