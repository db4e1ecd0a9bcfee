// The tensors of one c10d call: where their values lie, and contiguous copies of those that need one.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <yali/comm/placement.hpp>

#include "streams.hpp"
#include "tensors.hpp"

namespace yali_torch {

enum class Use { kRead, kWrite, kUpdate };

class TensorCopies final : public Staging {
 public:
  /// Null if there is no room. That error is thrown when the call runs, so a queued call fails in its place in the
  /// order.
  std::byte* add(const at::Tensor& tensor, Use use, at::ScalarType type) try {
    const at::Tensor flat = tensor.new_empty(tensor.sizes(), tensor.options().dtype(type));
    copies_.push_back({tensor, flat, use});
    return bytes_at(flat.mutable_data_ptr());
  } catch (const c10::Error&) {
    error = std::current_exception();
    return nullptr;
  }

  std::exception_ptr error;

  void copy_in(yali::CudaStream stream) override {
    each(stream, [](const Copy& copy) {
      if (copy.use != Use::kWrite) copy.flat.copy_(copy.original);
    });
  }

  void copy_out(yali::CudaStream stream) override {
    each(stream, [](const Copy& copy) {
      if (copy.use != Use::kRead) copy.original.copy_(copy.flat);
    });
  }

 private:
  struct Copy {
    at::Tensor original;
    at::Tensor flat;
    Use use;
  };

  template <class Body>
  void each(yali::CudaStream handle, Body body) const {
    if (error) std::rethrow_exception(error);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::Device device = copies_[0].flat.device();
    if (device.is_cpu()) return static_cast<void>(std::ranges::for_each(copies_, body));
    const c10::Stream stream = SideStreams::find(handle, device);
    const c10::StreamGuard on_its_stream(stream);
    for (const Copy& copy : copies_) {
      c10::impl::VirtualGuardImpl(at::kCUDA).recordDataPtrOnStream(copy.flat.storage().data_ptr(), stream);
      body(copy);
    }
  }

  std::vector<Copy> copies_;
};

struct Operands {
  using List = c10::SmallVector<at::Tensor, 8>;

  /// The tensor's values in row-major order, which is the order that ranks with different strides agree on.
  std::byte* locate(const at::Tensor& tensor, Use use, bool must_copy = false) {
    if (must_copy || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())
      return copy(tensor, use, tensor.scalar_type());
    return bytes_at(use == Use::kRead ? tensor.const_data_ptr() : tensor.mutable_data_ptr());
  }

  std::byte* copy(const at::Tensor& tensor, Use use, at::ScalarType type) {
    if (!copies) copies = std::make_shared<TensorCopies>();
    return copies->add(tensor, use, type);
  }

  [[nodiscard]] c10::Device device() const {
    return !inputs.empty() ? inputs[0].device() : !outputs.empty() ? outputs[0].device() : at::kCPU;
  }

  List inputs;
  List outputs;
  List also_read;  // PREMUL_SUM's factors
  std::shared_ptr<TensorCopies> copies;
};

}  // namespace yali_torch
