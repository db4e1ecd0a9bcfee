// An array in the memory that the test program is built for, and a check on exceptions.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#ifdef YALI_TEST_ON_GPU
#include "gpu_buffer.hpp"
#endif

namespace yali::test {

#ifdef YALI_TEST_ON_GPU
inline constexpr bool kOnGpu = true;

template <class T>
class Array {
 public:
  explicit Array(const std::vector<T>& values) : size_(values.size()), memory_(allocate_buffer(size_ * sizeof(T) + 1)) {
    copy(data(), values.data());
  }

  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  [[nodiscard]] std::size_t size() const { return size_; }

  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> values(size_);
    copy(values.data(), data());
    return values;
  }

 private:
  void copy(T* to, const T* from) const {
    detail::cuda::check(cudaMemcpy(to, from, size_ * sizeof(T), cudaMemcpyDefault), "copy");
    detail::cuda::check(cudaStreamSynchronize(nullptr), "copy");
  }

  std::size_t size_;
  GpuBuffer memory_;
};

inline bool has_gpu() {
  int gpus = 0;
  return cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0;
}
#else
inline constexpr bool kOnGpu = false;

template <class T>
struct Array : std::vector<T> {
  explicit Array(const std::vector<T>& values) : std::vector<T>(values) {}
  [[nodiscard]] std::vector<T> values() const { return *this; }
};
#endif

template <class Exception, class Call>
void expect_error(const std::string& text, Call call) {
  try {
    call();
    ADD_FAILURE() << "no error, instead of: " << text;
  } catch (const Exception& error) {
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
  }
}

}  // namespace yali::test
