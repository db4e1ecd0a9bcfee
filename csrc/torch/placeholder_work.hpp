// Work for calls that would otherwise return none. The flight recorder learns a call's end only from its Work.
#pragma once

#include "work.hpp"

namespace yali_torch {

/// A synchronous call: it has ended, or is on the caller's stream. So there is nothing to wait for.
class InlineWork final : public YaliWork {
 public:
  InlineWork(CommPtr comm, c10d::OpType type, yali::Request queued) : YaliWork(std::move(comm), {type, nullptr}, {}) {
    request = std::move(queued);
    finish();
  }

  FuturePtr result_for_recorder() override {
    if (request.state().event) return GpuResults::of(comm_, request);
    tell_recorder(/*has_failed=*/false);
    return YaliWork::result_for_recorder();
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

/// A message of a batch, which starts only when the batch ends.
class BatchedWork final : public RecordedWork {
 public:
  using RecordedWork::RecordedWork;

  static void start(const std::vector<c10::intrusive_ptr<BatchedWork>>& messages, const WorkPtr& batch) {
    for (const auto& message : messages) message->batch_ = batch;
    if (messages.empty() || !messages[0]->recorded_) return;  // as in a capture
    std::vector<FuturePtr> results;
    results.reserve(messages.size());
    for (const auto& message : messages) results.push_back(message->result_for_recorder());
    static_cast<RecordedWork&>(*batch).result_for_recorder()->addCallback([results](c10::ivalue::Future& ended) {
      for (const FuturePtr& result : results) result->markCompleted(ended.value());
    });
  }

  bool isCompleted() override { return batch_ && batch_->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override { return !batch_ || batch_->wait(timeout); }
  float getDuration() const override { return batch_ ? batch_->getDuration() : Work::getDuration(); }

 private:
  WorkPtr batch_;
};

}  // namespace yali_torch
