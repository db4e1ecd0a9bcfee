// Unix sockets with abstract names, which leave no file and end with their process. They reach the processes of one
// network namespace.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <map>

#include "yali/core/scope.hpp"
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

/// Where other processes of the user leave open descriptors for this one. Nothing here waits.
class DescriptorInbox {
 public:
  DescriptorInbox() {
    if (!socket_.take_name(join(address_)) || listen(socket_.number(), SOMAXCONN) != 0)
      throw_system_error("cannot listen on a Unix socket");
  }

  [[nodiscard]] std::uint64_t address() const { return address_; }

  static void send(std::uint64_t address, int sender, const Descriptor& descriptor) {
    const LocalSocket socket(SOCK_SEQPACKET);
    if (!socket.connect_to(join(address)))
      throw_system_error("cannot reach a peer's Unix socket, for which both must be in one network namespace");
    if (!socket.leads_to_own_user()) throw SetupError("a peer's Unix socket belongs to another user");
    Datagram datagram(sender, descriptor.number());
    if (sendmsg(socket.number(), &datagram.message, MSG_NOSIGNAL) < 0) throw_system_error("cannot pass a descriptor");
  }

  /// Those that have been sent, by sender.
  std::map<int, Descriptor> take() {
    std::map<int, Descriptor> arrived;
    while (true) {
      const LocalSocket caller(Descriptor(accept4(socket_.number(), nullptr, nullptr, SOCK_CLOEXEC)));
      if (caller.number() < 0 && errno == EAGAIN) return arrived;
      if (caller.number() < 0) throw_system_error("cannot take a descriptor");
      Datagram datagram(0, -1);
      if (!caller.leads_to_own_user() ||
          recvmsg(caller.number(), &datagram.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0)
        continue;
      if ((datagram.message.msg_flags & MSG_CTRUNC) != 0) throw_system_error("cannot take a descriptor", EMFILE);
      arrived.emplace(datagram.sender, datagram.descriptor());
    }
  }

 private:
  struct Datagram : NonCopyable {
    Datagram(int from, int number) : sender(from) {
      message.msg_iov = &text;
      message.msg_iovlen = 1;
      message.msg_control = control;
      message.msg_controllen = sizeof(control);
      cmsghdr* header = CMSG_FIRSTHDR(&message);
      header->cmsg_len = CMSG_LEN(sizeof(int));
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      std::memcpy(control + CMSG_LEN(0), &number, sizeof(number));
    }

    [[nodiscard]] int descriptor() const {
      int number = 0;
      std::memcpy(&number, control + CMSG_LEN(0), sizeof(number));
      return number;
    }

    int sender;
    iovec text{&sender, sizeof(sender)};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr message{};
  };

  std::uint64_t address_ = random_token();
  LocalSocket socket_{SOCK_SEQPACKET};
};

}  // namespace yali::detail
