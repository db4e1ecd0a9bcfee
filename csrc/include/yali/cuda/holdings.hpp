// What a rank's kernels of one purpose refer to. A captured graph keeps it alive.
#pragma once

#include "yali/cuda/lulls.hpp"
#include "yali/cuda/zero_copy.hpp"

namespace yali::detail::cuda {

/// No peer is awaited at the end: a call that has finished here has no write of theirs in flight, and the driver
/// keeps the memory until their mappings are closed.
template <class Letters, class Memory>
class Holdings {
 public:
  explicit Holdings(int device) : device_(device) {}
  Holdings(const Holdings&) = delete;
  Holdings& operator=(const Holdings&) = delete;

  ~Holdings() {
    witness_.reset();
    if (zero_copy) zero_copy->cache().stop();
    Lulls::get().release_on(device_, [&] {
      zero_copy.reset();
      memory = {};
      mailbox.reset();
    });
  }

  /// With its GPU current.
  void open_mailbox() {
    mailbox = allocate_mapped<Letters>();
    witness_.emplace(mailbox->alarms);
  }

  MappedHost<Letters> mailbox;
  Memory memory;
  std::optional<ZeroCopy> zero_copy;

 private:
  int device_;
  std::optional<Lulls::Witness> witness_;
};

}  // namespace yali::detail::cuda
