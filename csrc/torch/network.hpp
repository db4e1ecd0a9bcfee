// The network over PyTorch's Gloo backend and the group's store. yali_torch._gloo makes the former, so that this build
// does not depend on its headers.
#pragma once

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "gloo.hpp"
#include "store_board.hpp"

namespace yali_torch {

class TorchNetwork final : public Network {
 public:
  TorchNetwork(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  [[nodiscard]] std::string name() const override { return "gloo"; }

  void connect(std::uint64_t token, Timeout timeout) override {
    const auto part_of_store = [&](const char* name) -> c10::intrusive_ptr<c10d::Store> {
      return c10::make_intrusive<c10d::PrefixStore>(join("yali/", token, "/", name), store_);
    };
    board_ = std::make_unique<StoreBoard>(part_of_store("board"), rank_);
    const bool is_lazy = ask<bool>("connects_lazily", size_);
    const auto store = part_of_store("gloo");
    // A lazy pair waits in the store's connection, which serves one thread at a time.
    gloo_ = std::make_shared<Gloo>(
        ask<c10::intrusive_ptr<c10d::Backend>>("make_gloo", is_lazy ? store->clone() : store, rank_, size_, timeout),
        is_lazy);
    if (!is_lazy) return;
    run_detached([gloo = gloo_, peers = RollCall::neighbours(rank_, size_)] {  // for has_lost()
      for (const int peer : peers) gloo->probe(peer);
    });
  }

  void close() override {
    if (!gloo_) return;
    board_->flush();
    gloo_->abandon();
    // So that no thread is left in Gloo as the process ends.
    for (int round = 0; round < 200 && gloo_.use_count() > 1; ++round)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    gloo_.reset();
    board_.reset();
  }

  bool exchange(std::span<const Transfer> transfers, std::atomic<int>& awaited) override {
    return gloo_->exchange(transfers, awaited);
  }
  void abandon() override { gloo_->abandon(); }
  bool has_lost(int rank) override { return gloo_->is_connected(rank) && !gloo_->probe(rank); }

  void listen_to(int peer) override { gloo_->listen_to(peer); }
  void send(int peer, std::string frame) override { gloo_->send(peer, std::move(frame)); }
  std::vector<Event> take_events() override { return gloo_->take_events(); }
  bool wake_with(const std::function<void()>& wake) override {
    if (gloo_) gloo_->wake_with(wake);
    return true;
  }

  void visit(std::string note, std::vector<int> ranks) override { board_->visit(std::move(note), std::move(ranks)); }
  News hear() override { return board_->hear(); }
  void announce(const std::string& failure) override { board_->announce(failure); }
  void flush() override { board_->flush(); }

 private:
  template <class Result, class... Arguments>
  static Result ask(const char* function, const Arguments&... arguments) {
    const pybind11::gil_scoped_acquire gil;
    try {
      return pybind11::module_::import("yali_torch._gloo").attr(function)(arguments...).template cast<Result>();
    } catch (const pybind11::error_already_set& error) {
      throw yali::SetupError(pybind11::str(error.value()));
    }
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::unique_ptr<StoreBoard> board_;
  std::shared_ptr<Gloo> gloo_;
};

}  // namespace yali_torch
