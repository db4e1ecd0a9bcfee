// Passing open descriptors between the processes of one user.
#pragma once

#include <poll.h>

#include <array>
#include <functional>
#include <map>

#include "yali/os/local_socket.hpp"
#include "yali/os/process.hpp"

namespace yali::detail {

struct Datagram : NonCopyable {
  using Text = std::array<std::uint64_t, 2>;

  Datagram(Text about, int number) : text(about) {
    message.msg_iov = &body;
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

  Text text;
  iovec body{&text, sizeof(text)};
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

  static void send(std::uint64_t address, Datagram::Text label, const Descriptor& descriptor) {
    Datagram(label, descriptor.number()).send(connect_to_peer(address));
  }

  /// Those that have been sent, by their labels.
  std::map<Datagram::Text, Descriptor> take() {
    std::map<Datagram::Text, Descriptor> arrived;
    while (true) {
      const LocalSocket caller = socket_.take_caller();
      if (caller.number() < 0 && errno == EAGAIN) return arrived;
      if (caller.number() < 0) throw_system_error("cannot take a descriptor");
      Datagram datagram({}, -1);
      if (caller.leads_to_own_user() && datagram.receive(caller)) arrived.emplace(datagram.text, datagram.descriptor());
    }
  }

 private:
  std::uint64_t address_ = random_token();
  LocalSocket socket_{SOCK_SEQPACKET};
};

/// Hands out descriptors by key, on a thread that lasts as long as the process.
class DescriptorServer {
 public:
  struct Answer {
    Descriptor descriptor;
    Datagram::Text about;
  };
  using Open = std::function<Answer(Datagram::Text key)>;

  /// Returns its address. open(key) throws Error if it has none.
  static std::uint64_t start(Open open) {
    const std::uint64_t address = random_token();
    LocalSocket listener(SOCK_SEQPACKET);
    listener.listen_as(join(address));
    start_thread([listener = std::move(listener), open = std::move(open)] {
      while (true) serve_one(listener, open);
    }).detach();
    return address;
  }

  static Answer fetch(std::uint64_t address, Datagram::Text key) {
    const LocalSocket socket = connect_to_peer(address);
    Datagram datagram({}, -1);
    if (::send(socket.number(), &key, sizeof(key), MSG_NOSIGNAL) < 0 || !has_input(socket) || !datagram.receive(socket))
      throw SetupError("a peer has not sent its descriptor");
    return {Descriptor(datagram.descriptor()), datagram.text};
  }

 private:
  /// The other process may be stopped.
  static bool has_input(const LocalSocket& socket, int milliseconds = 3000) {
    pollfd watched{socket.number(), POLLIN, 0};
    return poll(&watched, 1, milliseconds) > 0;
  }

  static void serve_one(const LocalSocket& listener, const Open& open) try {
    if (!has_input(listener, -1)) return;
    const LocalSocket caller = listener.take_caller();
    if (caller.number() < 0) return std::this_thread::sleep_for(std::chrono::milliseconds(100));  // at the file limit
    Datagram::Text key{};
    if (!caller.leads_to_own_user() || !has_input(caller) ||
        ::recv(caller.number(), &key, sizeof(key), 0) != sizeof(key))
      return;
    const Answer answer = open(key);
    Datagram(answer.about, answer.descriptor.number()).send(caller);
  } catch (const Error&) {  // the caller sees its connection close
  }
};

}  // namespace yali::detail
