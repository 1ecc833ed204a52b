#include "communicator.h"

#include <c10/core/StreamGuard.h>

#include "runtime.h"

namespace sim {
namespace {

using Tensors = Communicator::Tensors;

class Collective final : public c10d::Work {
 public:
  Collective(std::shared_future<void> bytes, c10::Stream stream, Tensors held, Tensors results)
      : bytes_(std::move(bytes)),
        stream_(stream),
        end_(Tracker::get().record(stream.id())),
        held_(std::move(held)),
        results_(std::move(results)) {}

  // NCCL's watchdog keeps the tensors of a collective that nobody has waited for.
  ~Collective() override {
    for (const at::Tensor& tensor : held_) {
      record_stream(tensor.storage().data_ptr(), stream_);
    }
  }

  bool isCompleted() override {
    return Tracker::get().query(end_);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    bytes_.get();
    Tracker::get().make_wait(current_stream(), end_);
    if (timeout != kNoTimeout) {
      Tracker::get().host_waits(end_, "Work.wait() with a timeout");
    }
    held_.clear();
    return true;
  }

  Tensors result() override {
    return results_;
  }

  // Complete at once, and ordered on the communicator's stream.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    bytes_.get();
    const c10::StreamGuard guard(stream_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::create(c10::TensorType::get()), std::vector<c10::Device>{kDevice});
    future->markCompleted(results_);
    return future;
  }

 private:
  std::shared_future<void> bytes_;
  c10::Stream stream_;
  Clock end_;
  Tensors held_, results_;
};

// They keep the memory valid for Gloo's threads, whatever becomes of the device's tensors.
Tensors owning_aliases(const Tensors& tensors) {
  const c10::InferenceMode writable_on_any_thread(false);
  Tensors aliases;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(
        on_device(tensor) && tensor.is_non_overlapping_and_dense(),
        "sim: a collective takes dense tensors on the device");
    const auto keep = [memory = Tracker::get().memory_at(tensor.const_data_ptr())](void*) {};
    aliases.push_back(
        at::from_blob(
            tensor.mutable_data_ptr(), tensor.sizes(), tensor.strides(), keep, tensor.dtype()));
  }
  return aliases;
}

Tensors first_of(const std::vector<Tensors>& lists) {
  return lists.empty() ? Tensors() : lists[0];
}

} // namespace

Communicator::Communicator(c10::intrusive_ptr<c10d::Backend> gloo)
    : Backend(gloo->getRank(), gloo->getSize()),
      options_(gloo->getBackendOptions()),
      gloo_(std::move(gloo)),
      stream_(new_stream()) {}

void Communicator::Wire::finish(const Work& work) const {
  while (!work->isCompleted()) {
    if (*aborted) {
      // Destroying Gloo would join the thread that is still inside this collective.
      new Wire(*this);
      throw std::runtime_error("sim: the communicator was aborted");
    }
    try {
      work->wait(std::chrono::milliseconds(100));
    } catch (const std::exception&) {
      // The end of a slice. A real failure completes the work.
    }
  }
  work->wait();
}

Communicator::Work Communicator::start(
    const std::string& kind,
    const Tensors& reads,
    const Tensors& writes,
    bool asynchronous,
    std::function<void(Wire&)> move_bytes) {
  Wire wire{gloo(), aborted_, owning_aliases(reads), owning_aliases(writes)};
  Tracker& tracker = Tracker::get();
  const int caller = current_stream();
  const c10::Stream stream =
      asynchronous ? stream_ : c10::Stream(c10::Stream::UNSAFE, kDevice, caller);
  const c10::StreamGuard guard(stream);
  tracker.make_wait(stream.id(), tracker.record(caller));
  tracker.launch(kind);
  ++started_;
  Tensors held;
  for (const auto& [tensors, how] : {std::pair{&reads, Touch::kRead}, {&writes, Touch::kWrite}}) {
    for (const at::Tensor& tensor : *tensors) {
      tracker.touch(span_of(tensor), how);
      held.push_back(tensor);
    }
  }
  const auto bytes = queue_->push([wire, move_bytes]() mutable { move_bytes(wire); });
  if (connected_.insert(kind).second) {
    tracker.host_waits(Clock(), "the first " + kind + " of a communicator, which connects");
    bytes.get();
  } else if (!asynchronous) {
    bytes.get();
  }
  return c10::make_intrusive<Collective>(bytes, stream, held, writes.empty() ? reads : writes);
}

void Communicator::shutdown() {
  try {
    if (!connected_.empty()) {
      barrier({});
    }
  } catch (const std::exception&) {
    // This rank or a peer has aborted.
  }
  abort();
}

void Communicator::abort() {
  const std::lock_guard<std::mutex> lock(mutex_);
  *aborted_ = true;
  gloo_.reset();
}

c10::intrusive_ptr<c10d::Backend> Communicator::gloo() {
  const std::lock_guard<std::mutex> lock(mutex_);
  TORCH_CHECK(gloo_, "sim: the communicator was aborted or shut down");
  return gloo_;
}

Communicator::Work Communicator::barrier(const c10d::BarrierOptions&) {
  const Work work = start("barrier", {}, {}, /*asynchronous=*/false, [](Wire& wire) {
    wire.finish(wire.gloo->barrier());
  });
  Tracker::get().host_waits(Tracker::get().record(current_stream()), "a barrier");
  return work;
}

Communicator::Work Communicator::allreduce(
    Tensors& tensors, const c10d::AllreduceOptions& options) {
  return start("all-reduce", {}, tensors, options.asyncOp, [options](Wire& wire) {
    wire.finish(wire.gloo->allreduce(wire.writes, options));
  });
}

// It leaves the other ranks' tensors as they were sent.
Communicator::Work Communicator::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const bool root = options.rootRank == getRank();
  return start(
      "reduce", root ? Tensors() : tensors, root ? tensors : Tensors(), options.asyncOp,
      [options, root](Wire& wire) {
        Tensors total = root ? wire.writes : Tensors{wire.reads.at(0).clone()};
        wire.finish(wire.gloo->reduce(total, options));
      });
}

Communicator::Work Communicator::broadcast(
    Tensors& tensors, const c10d::BroadcastOptions& options) {
  const bool root = options.rootRank == getRank();
  return start(
      "broadcast", root ? tensors : Tensors(), root ? Tensors() : tensors, options.asyncOp,
      [options, root](Wire& wire) {
        wire.finish(wire.gloo->broadcast(root ? wire.reads : wire.writes, options));
      });
}

Communicator::Work Communicator::allgather(
    std::vector<Tensors>& parts, Tensors& own, const c10d::AllgatherOptions& options) {
  return start("all-gather", own, parts.at(0), options.asyncOp, [](Wire& wire) {
    std::vector<Tensors> lists{wire.writes};
    wire.finish(wire.gloo->allgather(lists, wire.reads));
  });
}

Communicator::Work Communicator::gather(
    std::vector<Tensors>& parts, Tensors& own, const c10d::GatherOptions& options) {
  return start("gather", own, first_of(parts), options.asyncOp, [options](Wire& wire) {
    std::vector<Tensors> lists(wire.writes.empty() ? 0 : 1, wire.writes);
    wire.finish(wire.gloo->gather(lists, wire.reads, options));
  });
}

Communicator::Work Communicator::scatter(
    Tensors& own, std::vector<Tensors>& parts, const c10d::ScatterOptions& options) {
  return start("scatter", first_of(parts), own, options.asyncOp, [options](Wire& wire) {
    std::vector<Tensors> lists(wire.reads.empty() ? 0 : 1, wire.reads);
    wire.finish(wire.gloo->scatter(wire.writes, lists, options));
  });
}

Communicator::Work Communicator::_allgather_base(
    at::Tensor& whole, at::Tensor& shard, const c10d::AllgatherOptions& options) {
  Tensors wholes{whole}, shards{shard};
  return allgather_into_tensor_coalesced(wholes, shards, options);
}

Communicator::Work Communicator::allgather_into_tensor_coalesced(
    Tensors& wholes, Tensors& shards, const c10d::AllgatherOptions& options) {
  return start("all-gather", shards, wholes, options.asyncOp, [](Wire& wire) {
    for (size_t i = 0; i < wire.reads.size(); ++i) {
      std::vector<Tensors> parts{wire.writes[i].view({wire.gloo->getSize(), -1}).unbind()};
      Tensors own{wire.reads[i].flatten().clone()};
      wire.finish(wire.gloo->allgather(parts, own));
    }
  });
}

// In place, it leaves the other ranks' shards as they were sent.
Communicator::Work Communicator::reduce_scatter_tensor_coalesced(
    Tensors& shards, Tensors& wholes, const c10d::ReduceScatterOptions& options) {
  return start("reduce-scatter", wholes, shards, options.asyncOp, [options](Wire& wire) {
    c10d::AllreduceOptions reduction;
    reduction.reduceOp = options.reduceOp;
    for (size_t i = 0; i < wire.reads.size(); ++i) {
      Tensors total{wire.reads[i].view({wire.gloo->getSize(), -1}).clone()};
      wire.finish(wire.gloo->allreduce(total, reduction));
      wire.writes[i].view({-1}).copy_(total[0][wire.gloo->getRank()]);
    }
  });
}

Communicator::Work Communicator::alltoall_base(
    at::Tensor& received,
    at::Tensor& sent,
    std::vector<int64_t>& received_splits,
    std::vector<int64_t>& sent_splits,
    const c10d::AllToAllOptions& options) {
  return start("all-to-all", {sent}, {received}, options.asyncOp, [=](Wire& wire) mutable {
    wire.finish(
        wire.gloo->alltoall_base(wire.writes[0], wire.reads[0], received_splits, sent_splits));
  });
}

} // namespace sim
