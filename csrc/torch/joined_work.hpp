// The handle of several calls that were coalesced.
#pragma once

#include "work.hpp"

namespace yali_torch {

class JoinedWork final : public c10d::Work {
 public:
  JoinedWork(int rank, std::vector<c10::intrusive_ptr<Work>> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override {
    return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    const auto failed = std::ranges::find_if(works_, [](const auto& work) { return !work->isSuccess(); });
    return failed == works_.end() ? nullptr : (*failed)->exception();
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const auto& work : works_) std::ranges::copy(work->result(), std::back_inserter(all));
    return all;
  }

  void synchronize() override {
    for (const auto& work : works_) work->synchronize();
    Work::synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    using std::chrono::milliseconds;
    const auto start = std::chrono::steady_clock::now();
    for (const auto& work : works_) {
      const auto left = timeout - std::chrono::floor<milliseconds>(std::chrono::steady_clock::now() - start);
      work->wait(timeout == kNoTimeout ? timeout : std::max(left, milliseconds(1)));
    }
    Work::synchronize();
    return true;
  }

  float getDuration() const override {
    float sum = 0;
    for (const auto& work : works_) sum += work->getDuration();
    return sum;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return join(&Work::getFuture, c10::ListType::ofTensors(), [](const Futures& parts) {
      std::vector<at::Tensor> all;
      for (const auto& part : parts) std::ranges::copy(part->value().toTensorVector(), std::back_inserter(all));
      return c10::IValue(all);
    });
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return join(&Work::getFutureResult, c10::IntType::get(), [](const Futures& parts) {
      const auto failed = std::ranges::find_if(parts, [](const auto& part) { return part->value().toInt() != 0; });
      return (failed == parts.end() ? parts[0] : *failed)->value();
    });
  }

 private:
  using Future = c10::ivalue::Future;
  using Futures = std::vector<c10::intrusive_ptr<Future>>;

  /// A future with the value combine(the parts' futures), once all of those are complete.
  c10::intrusive_ptr<Future> join(c10::intrusive_ptr<Future> (Work::*future_of)(), const c10::TypePtr& type,
                                  c10::IValue (*combine)(const Futures&)) {
    const auto parts = std::make_shared<Futures>();
    std::vector<c10::Device> devices;
    for (const auto& work : works_) {
      const Future& part = *parts->emplace_back(((*work).*future_of)());
      if (devices.empty()) devices = part.devices();
    }
    auto joined = c10::make_intrusive<Future>(type, devices);
    const auto left = std::make_shared<std::atomic<std::size_t>>(parts->size());
    for (const auto& part : *parts) {
      part->addCallback([=](Future& /*ended*/) {
        if (--*left != 0) return;
        try {
          for (const auto& each : *parts) each->waitAndThrow();  // which orders the stream
          joined->markCompleted(combine(*parts));
        } catch (const std::exception&) {
          joined->setError(std::current_exception());
        }
      });
    }
    return joined;
  }
  std::vector<c10::intrusive_ptr<Work>> works_;
};

}  // namespace yali_torch
