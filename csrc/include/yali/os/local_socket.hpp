// Unix sockets with abstract names, which leave no file and end with their process. They reach the processes of one
// network namespace.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "yali/os/shared_memory.hpp"

namespace yali::detail {

class LocalSocket {
 public:
  explicit LocalSocket(int type) : LocalSocket(Descriptor(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0))) {
    if (number() < 0) throw_system_error("cannot make a Unix socket");
  }
  explicit LocalSocket(Descriptor open) : file_(std::move(open)) {}

  [[nodiscard]] int number() const { return file_.number(); }
  [[nodiscard]] bool take_name(const std::string& name) const { return with_address(name, bind); }
  [[nodiscard]] bool connect_to(const std::string& name) const { return with_address(name, connect); }

  void listen_as(const std::string& name) const {
    if (!take_name(name) || listen(number(), SOMAXCONN) != 0) throw_system_error("cannot listen on a Unix socket");
  }

  /// A connection that is waiting. Without one, its number is negative and errno says why.
  [[nodiscard]] LocalSocket take_caller() const {
    return LocalSocket(Descriptor(accept4(number(), nullptr, nullptr, SOCK_CLOEXEC)));
  }

  /// Anyone can use an abstract name.
  [[nodiscard]] bool leads_to_own_user() const {
    ucred peer{};
    socklen_t length = sizeof(peer);
    return getsockopt(number(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
  }

 private:
  bool with_address(const std::string& name, int (*use)(int, const sockaddr*, socklen_t)) const {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    const std::size_t length = ("yali-" + name).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
    return use(number(), reinterpret_cast<const sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) ==
           0;
  }

  Descriptor file_;
};

}  // namespace yali::detail
