// Forked ranks that call NCCL through its own header, as any program does.
#pragma once

#include <fcntl.h>
#include <gtest/gtest.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>

#define EXPECT_OK(call) EXPECT_EQ(static_cast<int>(call), 0) << ncclGetLastError(nullptr)

namespace nccl_test {

inline constexpr unsigned kLongestTest = 60;  // seconds

struct Shared {
  std::atomic<int> arrivals;
  ncclUniqueId id;
  std::atomic<pid_t> first_rank;
};

template <class Condition>
void await(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));  // until the process's alarm
}

inline int count_gpus() {
  int count = 0;
  EXPECT_OK(cudaGetDeviceCount(&count));
  return count;
}

struct Rank {
  int rank;
  int size;
  Shared* shared;
  int barriers = 0;

  void barrier() {
    ++shared->arrivals;
    ++barriers;
    await([&] { return shared->arrivals >= barriers * size; });
  }

  ncclUniqueId new_id() {
    barrier();
    if (rank == 0) {
      EXPECT_OK(ncclGetUniqueId(&shared->id));
    }
    barrier();
    return shared->id;
  }

  ncclComm_t connect() {
    ncclComm_t comm = nullptr;
    EXPECT_OK(ncclCommInitRank(&comm, size, new_id(), rank));
    return comm;
  }
};

struct Outcome {
  int status;
  std::string log;
};

/// `may_die`: they stay away from MPS, where one's death can harm the others.
inline std::vector<Outcome> run_ranks(int size, const std::function<void(Rank&)>& body, bool may_die = false) {
  std::string folder = "/tmp/yali-test-XXXXXX";
  EXPECT_NE(mkdtemp(folder.data()), nullptr);
  auto* shared =
      new (mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Shared{};
  std::vector<pid_t> children;
  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    if (children.emplace_back(fork()) != 0) continue;
    alarm(kLongestTest);
    std::filesystem::current_path(folder);
    dup2(open(std::to_string(rank).c_str(), O_WRONLY | O_CREAT, 0600), STDERR_FILENO);
    setenv("YALI_LOG", "info", 1);
    if (may_die) setenv("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent", 1);
    EXPECT_OK(cudaSetDevice(rank % count_gpus()));
    Rank self{rank, size, shared};
    body(self);
    std::exit(testing::Test::HasFailure() ? 3 : 0);
  }
  std::vector<Outcome> outcomes(size);
  for (int rank = 0; rank < size; ++rank) {
    waitpid(children[rank], &outcomes[rank].status, 0);
    std::getline(std::ifstream(folder + "/" + std::to_string(rank)), outcomes[rank].log, '\0');
  }
  std::filesystem::remove_all(folder);
  munmap(shared, sizeof(Shared));
  return outcomes;
}

inline bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

/// Every rank must end well, and say `said`.
inline void expect_all(const std::vector<Outcome>& outcomes, const std::string& said) {
  for (const Outcome& outcome : outcomes) {
    EXPECT_EQ(outcome.status, 0) << outcome.log;
    EXPECT_TRUE(has(outcome.log, said)) << outcome.log;
  }
}

/// The same, and Yali must have served all their calls.
inline void expect_served(const std::vector<Outcome>& outcomes) {
  expect_all(outcomes, "passed on 0 calls (0 bytes)\n");
  for (const Outcome& outcome : outcomes) EXPECT_FALSE(has(outcome.log, "because")) << outcome.log;
}

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

/// It is never freed, since that would wait for the whole GPU.
template <class T>
T* upload(const std::vector<T>& values, void* at = nullptr) {
  if (at == nullptr) {
    EXPECT_OK(cudaMalloc(&at, values.size() * sizeof(T)));
  }
  EXPECT_OK(cudaMemcpy(at, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  EXPECT_OK(cudaStreamSynchronize(nullptr));
  return static_cast<T*>(at);
}

inline float* filled(std::size_t count, float value) { return upload(std::vector(count, value)); }

template <class T>
std::vector<T> download(const T* at, std::size_t count, cudaStream_t stream = nullptr) {
  std::vector<T> values(count);
  EXPECT_OK(cudaMemcpyAsync(values.data(), at, count * sizeof(T), cudaMemcpyDefault, stream));
  EXPECT_OK(cudaStreamSynchronize(stream));
  return values;
}

inline ncclResult_t settled(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  await([&] { return ncclCommGetAsyncError(comm, &state) != ncclSuccess || state != ncclInProgress; });
  return state;
}

/// The sum of every rank's `value`.
inline float summed(ncclComm_t comm, float value) {
  float* buffer = filled(4, value);
  ncclAllReduce(buffer, buffer, 4, ncclFloat, ncclSum, comm, nullptr);
  EXPECT_OK(settled(comm));
  return download(buffer, 4)[3];
}

}  // namespace nccl_test
