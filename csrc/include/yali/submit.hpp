// Takes a described collective the rest of the way: checks its buffers, then runs it as its options say.
#pragma once

#include "yali/comm.hpp"
#include "yali/cpu/tagged.hpp"
#include "yali/request.hpp"
#include "yali/staging.hpp"

namespace yali::detail {

/// Runs start(deadline, done) for work that the messenger ends by calling done(error).
template <class Start>
Request submit_messages(CommState& comm, const Options& options, Start start) {
  if (options.async) comm.group->check_takes_threads();
  const auto completion = std::make_shared<Completion>();
  // A callback waits from the start, and so does a call that has a timeout of its own.
  const auto waiters = options.async && !options.on_done && !options.timeout ? std::make_shared<Waiters>() : nullptr;
  start(Deadline{comm.group->timeout(options.timeout), waiters},
        [completion, on_done = options.on_done](const std::exception_ptr& error) {
          if (on_done) on_done(error);
          completion->finish(error);
        });
  Request request(completion, comm.group, /*moves_messages=*/true, waiters);
  if (!options.async) request.wait();
  return request;
}

inline constexpr int kCollectivesStream = -1;

/// Runs body(gpu) on the call's stream, or if it is asynchronous, after that on the side stream of this number.
template <class Body>
Request submit_to_gpu(CommState& comm, const Options& options, Gpu gpu, int side_stream, Body body) {
  if (options.async) {
    const std::lock_guard lock(comm.mutex);
    auto& side = comm.side_streams[side_stream];
    if (!side) side = gpu_runtime->make_stream(gpu.device);
    gpu_runtime->record(gpu.device, gpu.stream)->order(side.get());
    gpu.stream = side.get();
  }
  body(gpu);
  Request request(gpu_runtime->record(gpu.device, gpu.stream), comm.group, options.stream);
  if (!options.stream && !options.async) request.wait();
  return request;
}

/// A collective with its buffers.
struct Job {
  Operation operation;
  Operands operands;
  double factor;
  Algorithm algorithm;
  std::size_t send_skip = 0;  // in place: where in the buffer the input starts
  bool copies_input = false;

  /// Calls body(call, output), with the buffers made contiguous for as long as copies of `output` and `input` live.
  template <class Body>
  void stage(const std::optional<Gpu>& gpu, Body body) const {
    const std::size_t width = operands.element.width;
    const Staged input(operands.send, send_skip + operation.send_bytes, width, gpu, copies_input);
    const bool shares_buffer = operation.fingerprint.collective == Collective::kBroadcast;
    const Staged output = shares_buffer ? input : Staged(operands.recv, operation.recv_bytes, width, gpu);
    body(operation.call({input.data() + send_skip, output.data(), factor}, algorithm), input, output);
  }

  void run(Group& group, const Placement& where) const {
    stage(where.gpu, [&](const Call& call, const Staged& /*input*/, const Staged& output) {
      group.run(call, where);
      output.write_back();
    });
  }
};

/// Resolves `in_place`, and refuses buffers that are null, of the wrong length or in each other's way.
inline void check_operands(Job& job, bool may_be_longer) {
  auto& [send, recv, element] = job.operands;
  Operation& operation = job.operation;
  const Collective collective = operation.fingerprint.collective;
  const bool in_place = send.in_place;
  if (in_place) {
    send = recv;
    if (collective == Collective::kAllgather || collective == Collective::kGather)
      job.send_skip = operation.own_in_recv;
    if (collective == Collective::kScatter && operation.send_bytes != 0) {
      // The root's own part stays where it is.
      const std::size_t root = operation.root;
      operation.parts[root] = operation.parts[operation.parts.size() / 2 + root] = {0, 0};
      operation.recv_bytes = 0;
    }
    check_buffer(recv, std::max(operation.recv_bytes, job.send_skip + operation.send_bytes), element.width, "recv",
                 may_be_longer);
  } else {
    // A buffer that this rank does not use may be anything.
    if (operation.send_bytes != 0) check_buffer(send, operation.send_bytes, element.width, "send", may_be_longer);
    if (operation.recv_bytes != 0) check_buffer(recv, operation.recv_bytes, element.width, "recv", may_be_longer);
  }
  if (!send.grids.empty() || !recv.grids.empty()) return;
  if (!overlap(send.data + job.send_skip, operation.send_bytes, recv.data, operation.recv_bytes)) return;

  const bool rewrites_input = collective == Collective::kReduceScatter || collective >= Collective::kAlltoall;
  job.copies_input = rewrites_input && send.data == recv.data;
  const bool own_part_stays = collective < Collective::kAlltoall &&
                              send.data + job.send_skip + operation.own_in_send == recv.data + operation.own_in_recv;
  if (!job.copies_input && !own_part_stays) throw InvalidArgument("`send` and `recv` partly overlap");
}

inline Request submit_to_host(CommState& comm, Job job, const Options& options) {
  Group& group = *comm.group;
  const Placement where{.timeout = options.timeout};
  if (options.tag) {
    return submit_messages(comm, options, [&](const Deadline& deadline, const Messenger::Done& done) {
      job.stage(std::nullopt, [&](const Call& call, const Staged& input, const Staged& output) {
        const auto finish = [input, output, done](const std::exception_ptr& error) {
          if (!error) output.write_back();
          done(error);
        };
        post_tagged(call, group.rank(), group.size(), *options.tag, finish,
                    [&](std::span<const Transfer> transfers, Messenger::Done ended) {
                      group.post(transfers, deadline, std::move(ended));
                    });
      });
    });
  }
  if (!options.async && !options.on_done) {
    comm.queue.run([&] { job.run(group, where); });
    return {};
  }
  // What can refuse the call, or needs the caller's thread for MPI, must come before it is queued.
  group.check_takes_threads();
  if (!group.is_spread()) {
    const Setting setting = host_setting(group.size());
    choose_plan(job.operation.call({}, job.algorithm), setting.layout, setting.tuning);
  }
  group.prepare(where);
  const auto completion = std::make_shared<Completion>();
  post_or_fail(comm.queue, group, [&group, job = std::move(job), where, completion, on_done = options.on_done] {
    std::exception_ptr error;
    try {
      job.run(group, where);
    } catch (...) {
      error = std::current_exception();
      group.fail(error);  // or the peers would take the next queued call for this one
    }
    if (on_done && error) group.mark_raised();
    if (on_done) on_done(error);
    completion->finish(error);
  });
  Request request(completion, comm.group, /*moves_messages=*/false);
  if (!options.async) request.wait();
  return request;
}

/// `may_be_longer`: the call says by a count or by displacements how much of each buffer it uses.
inline Request submit(CommState& comm, Operation operation, Operands operands, const Options& options,
                      bool may_be_longer = false) {
  if (reduces(operation.fingerprint.collective)) {
    check_operator(operands.element, options.op);
    operation.fingerprint.op = options.op;
  }
  Job job{std::move(operation), std::move(operands), options.factor, options.algorithm};
  check_operands(job, may_be_longer);

  Locator locator(options);
  if (job.operation.send_bytes != 0) locator.add(job.operands.send, "send");
  if (job.operation.recv_bytes != 0) locator.add(job.operands.recv, "recv");
  if (job.operation.send_bytes + job.operation.recv_bytes == 0) {
    // With nothing to move, this rank must still join the others on their side.
    locator.add_unused(job.operands.send, "send");
    locator.add_unused(job.operands.recv, "recv");
  }
  const std::optional<Gpu> gpu = locator.gpu(*comm.group);
  if (!gpu) return submit_to_host(comm, std::move(job), options);
  if (options.tag) throw InvalidArgument("`tag` is for collectives on host buffers; on the GPU they match by order");
  return submit_to_gpu(comm, options, *gpu, kCollectivesStream, [&](Gpu there) {
    job.run(*comm.group, {there, options.timeout});
  });
}

}  // namespace yali::detail
