// Passing open descriptors between the processes of one user.
#pragma once

#include <poll.h>

#include <functional>
#include <map>

#include "yali/os/local_socket.hpp"
#include "yali/os/process.hpp"

namespace yali::detail {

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

  void send(const LocalSocket& socket) const {
    if (sendmsg(socket.number(), &message, MSG_NOSIGNAL) < 0) throw_system_error("cannot pass a descriptor");
  }

  /// False if none has arrived.
  bool receive(const LocalSocket& socket) {
    if (recvmsg(socket.number(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0) return false;
    if ((message.msg_flags & MSG_CTRUNC) != 0) throw_system_error("cannot take a descriptor", EMFILE);
    return true;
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

inline LocalSocket connect_to_peer(std::uint64_t address) {
  LocalSocket socket(SOCK_SEQPACKET);
  if (!socket.connect_to(join(address)))
    throw_system_error("cannot reach a peer's Unix socket, for which both must be in one network namespace");
  if (!socket.leads_to_own_user()) throw SetupError("a peer's Unix socket belongs to another user");
  return socket;
}

/// Where other processes of the user leave open descriptors for this one. Nothing here waits.
class DescriptorInbox {
 public:
  DescriptorInbox() { socket_.listen_as(join(address_)); }

  [[nodiscard]] std::uint64_t address() const { return address_; }

  static void send(std::uint64_t address, int sender, const Descriptor& descriptor) {
    Datagram(sender, descriptor.number()).send(connect_to_peer(address));
  }

  /// Those that have been sent, by sender.
  std::map<int, Descriptor> take() {
    std::map<int, Descriptor> arrived;
    while (true) {
      const LocalSocket caller = socket_.take_caller();
      if (caller.number() < 0 && errno == EAGAIN) return arrived;
      if (caller.number() < 0) throw_system_error("cannot take a descriptor");
      Datagram datagram(0, -1);
      if (caller.leads_to_own_user() && datagram.receive(caller))
        arrived.emplace(datagram.sender, datagram.descriptor());
    }
  }

 private:
  std::uint64_t address_ = random_token();
  LocalSocket socket_{SOCK_SEQPACKET};
};

/// Hands out descriptors by key, on a thread that lasts as long as the process.
class DescriptorServer {
 public:
  /// Returns its address. open(key) throws Error if it has none.
  static std::uint64_t start(std::function<Descriptor(std::uint64_t)> open) {
    const std::uint64_t address = random_token();
    LocalSocket listener(SOCK_SEQPACKET);
    listener.listen_as(join(address));
    start_thread([listener = std::move(listener), open = std::move(open)] {
      while (true) serve_one(listener, open);
    }).detach();
    return address;
  }

  static Descriptor fetch(std::uint64_t address, std::uint64_t key) {
    const LocalSocket socket = connect_to_peer(address);
    Datagram datagram(0, -1);
    if (::send(socket.number(), &key, sizeof(key), MSG_NOSIGNAL) < 0 || !has_input(socket) || !datagram.receive(socket))
      throw SetupError("a peer has not sent its descriptor");
    return Descriptor(datagram.descriptor());
  }

 private:
  /// The other process may be stopped.
  static bool has_input(const LocalSocket& socket, int milliseconds = 3000) {
    pollfd watched{socket.number(), POLLIN, 0};
    return poll(&watched, 1, milliseconds) > 0;
  }

  static void serve_one(const LocalSocket& listener, const std::function<Descriptor(std::uint64_t)>& open) try {
    if (!has_input(listener, -1)) return;
    const LocalSocket caller = listener.take_caller();
    if (caller.number() < 0) return std::this_thread::sleep_for(std::chrono::milliseconds(100));  // at the file limit
    std::uint64_t key = 0;
    if (caller.leads_to_own_user() && has_input(caller) && ::recv(caller.number(), &key, sizeof(key), 0) == sizeof(key))
      Datagram(0, open(key).number()).send(caller);
  } catch (const Error&) {  // the caller sees its connection close
  }
};

}  // namespace yali::detail
