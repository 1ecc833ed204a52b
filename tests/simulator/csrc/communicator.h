// A torch.distributed back end with NCCL's rules, whose bytes travel over Gloo.
//
// - A collective runs on the communicator's stream, after the current one, and wait() holds up the
//   current stream only. A synchronous one runs on the current stream.
// - The first collective of each kind connects, which blocks the host until all ranks are there.
// - shutdown() is collective, and abort() is not.
//
// wait() also blocks until the bytes are there, since later operators run at once. The tracker is
// not told, but a program that relies on wait() returning before its peers join will hang here.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <set>

#include "collective_queue.h"

namespace sim {

class Communicator final : public c10d::Backend {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;

  explicit Communicator(c10::intrusive_ptr<c10d::Backend> gloo);

  const std::string getBackendName() const override {
    return "simccl";
  }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return options_;
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    gloo()->setTimeout(timeout);
  }
  uint64_t getSequenceNumberForGroup() override {
    return started_;
  }
  void shutdown() override;
  void abort() override;

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Work barrier(const c10d::BarrierOptions& options) override;
  Work allgather(
      std::vector<Tensors>& parts, Tensors& own, const c10d::AllgatherOptions& options) override;
  Work gather(
      std::vector<Tensors>& parts, Tensors& own, const c10d::GatherOptions& options) override;
  Work scatter(
      Tensors& own, std::vector<Tensors>& parts, const c10d::ScatterOptions& options) override;
  // Newer versions of torch reach these through other names.
  Work _allgather_base(
      at::Tensor& whole, at::Tensor& shard, const c10d::AllgatherOptions& options) override;
  Work allgather_into_tensor_coalesced(
      Tensors& wholes, Tensors& shards, const c10d::AllgatherOptions& options) override;
  Work reduce_scatter_tensor_coalesced(
      Tensors& shards, Tensors& wholes, const c10d::ReduceScatterOptions& options) override;
  Work alltoall_base(
      at::Tensor& received,
      at::Tensor& sent,
      std::vector<int64_t>& received_splits,
      std::vector<int64_t>& sent_splits,
      const c10d::AllToAllOptions& options) override;

 private:
  // Gloo, and the CPU's view of a collective's tensors.
  struct Wire {
    c10::intrusive_ptr<c10d::Backend> gloo;
    std::shared_ptr<std::atomic<bool>> aborted;
    Tensors reads, writes;

    void finish(const Work& work) const;
  };

  Work start(
      const std::string& kind,
      const Tensors& reads,
      const Tensors& writes,
      bool asynchronous,
      std::function<void(Wire&)> move_bytes);

  c10::intrusive_ptr<c10d::Backend> gloo();

  c10::intrusive_ptr<Options> options_;
  // abort() may come from any thread, and drops Gloo, whose peers then fail.
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::shared_ptr<CollectiveQueue> queue_ = CollectiveQueue::for_new_communicator();
  std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>(false);
  c10::Stream stream_;
  std::set<std::string> connected_;
  uint64_t started_ = 0;
};

} // namespace sim
