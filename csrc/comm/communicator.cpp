#include "comm/communicator.h"

#include <ATen/ATen.h>

#include <chrono>

#include "comm/hierarchical_max.h"
#include "containers.h"
#include "torch_internals/streams.h"

namespace gradbuf {
namespace {

// Up to this much for each rank to send, the ring's latency costs more than its thrift saves.
constexpr size_t kMaxDirectBytes = size_t{1} << 20;
constexpr size_t kMaxSpareScratch = 6;
// Each rank's shard is a broadcast of its own.
constexpr int kMaxBroadcasts = 8;

constexpr std::chrono::milliseconds kBusySlice{1}, kIdleSlice{200};

// See Note [Gloo's own routes].
bool has_better_route(const Backend& over, const at::Tensor& tensor) {
  return over.can.needs_own_routes && tensor.is_cpu() && over.group->getSize() > 1;
}

} // namespace

bool worth_sending_to_all(const at::Tensor& tensor, int ranks) {
  return tensor.nbytes() * (ranks - 1) <= kMaxDirectBytes;
}

Communicator::Communicator(
    Backend buckets,
    std::vector<Group> agreements,
    Abilities agreements_can,
    at::Device agreement_device,
    bool needs_one_order,
    StallCallbacks stall)
    : buckets_(std::move(buckets)),
      agreements_(std::move(agreements)),
      agreements_can_(agreements_can),
      needs_one_order_(needs_one_order),
      agreement_device_(agreement_device),
      stall_(std::move(stall)),
      rank_(buckets_.group->getRank()),
      world_(buckets_.group->getSize()) {}

void Communicator::check_open() const {
  TORCH_CHECK(
      connected() || world_ == 1,
      "gradbuf: the wrapper's process group has been destroyed. To train on, make a new group and "
      "wrap the model again.");
}

Handle Communicator::sum(const at::Tensor& bucket) {
  check_open();
  if (!connected() || bucket.numel() == 0 || (world_ == 1 && buckets_.can.needs_own_routes)) {
    return {bucket};
  }
  wait_until_free();
  return start(buckets_, bucket, c10d::ReduceOp::SUM);
}

Handle Communicator::maximum(const at::Tensor& message) {
  check_open();
  if (world_ == 1) {
    return {message};
  }
  const Backend first{agreements_[0], agreements_can_};
  if (hierarchical()) {
    return track(first, message, {HierarchicalMax::start(agreements_, message)});
  }
  const at::Tensor sent = agreement_device_.is_cpu()
      ? message
      : message.pin_memory().to(agreement_device_, at::kInt, /*non_blocking=*/true);
  return start(first, sent, c10d::ReduceOp::MAX);
}

Handle Communicator::start(
    const Backend& over, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  if (has_better_route(over, tensor) && worth_sending_to_all(tensor, world_)) {
    const at::Tensor memory = scratch(2 * world_ * tensor.nbytes());
    const at::Tensor halves = memory.view(tensor.scalar_type()).view({2, world_, -1});
    return exchange(over, halves[0].copy_(tensor.view({-1})), {tensor, halves[1], op, memory});
  }
  return track(over, tensor, {all_reduce(*over.group, {tensor}, op)});
}

Handle Communicator::exchange(const Backend& over, const at::Tensor& sent, Versions versions) {
  Handle handle = track(over, versions.result, {all_to_all(*over.group, sent, versions.received)});
  handle.versions = std::make_shared<Versions>(std::move(versions));
  return handle;
}

// Reused, since right after backward a large malloc() first merges all the small blocks that the
// graph has freed, which took 0.6 ms for 1,000 tensors.
at::Tensor Communicator::scratch(size_t bytes) {
  const auto fits = [bytes](const at::Tensor& spare) { return spare.nbytes() == bytes; };
  const auto found = std::find_if(spare_scratch_.begin(), spare_scratch_.end(), fits);
  if (found == spare_scratch_.end()) {
    const c10::InferenceMode writable_later(false);
    return at::empty({static_cast<int64_t>(bytes)}, at::kByte);
  }
  at::Tensor spare = std::move(*found);
  spare_scratch_.erase(found);
  return spare;
}

// In the order of the ranks, so that all of them get the same bits.
void Communicator::reduce(Versions& versions) {
  at::Tensor flat = versions.result.view({-1});
  const at::Tensor by_rank = std::exchange(versions.received, at::Tensor()).view({world_, -1});
  for (int rank = 1; rank < world_; ++rank) {
    const at::Tensor so_far = rank == 1 ? by_rank[0] : flat;
    versions.op == c10d::ReduceOp::MAX ? at::maximum_out(flat, so_far, by_rank[rank])
                                       : at::add_out(flat, so_far, by_rank[rank]);
  }
  if (versions.scratch.defined()) {
    spare_scratch_.insert(spare_scratch_.begin(), std::move(versions.scratch));
    spare_scratch_.resize(std::min(spare_scratch_.size(), kMaxSpareScratch));
  }
}

Handle Communicator::track(const Backend& over, at::Tensor tensor, std::vector<Work> works) {
  for (const Work& work : works) {
    unfinished_.emplace_back(work, over.group != buckets_.group);
  }
  collectives_ += static_cast<int64_t>(works.size());
  return {std::move(tensor), std::move(works), over.can.polls};
}

at::Tensor Communicator::shard_of(const at::Tensor& flat) const {
  const int64_t numel = flat.numel() / world_;
  return flat.narrow(0, rank_ * numel, numel);
}

Handle Communicator::sum_shards(const at::Tensor& bucket) {
  // Gloo's own reduce-scatter cannot be polled.
  if (!connected() || bucket.numel() == 0 ||
      (buckets_.can.needs_own_routes && !has_better_route(buckets_, bucket))) {
    return sum(bucket);
  }
  if (buckets_.can.needs_own_routes) {
    return exchange(
        buckets_, bucket, {shard_of(bucket), at::empty_like(bucket), c10d::ReduceOp::SUM});
  }
  return track(buckets_, bucket, {reduce_scatter(*buckets_.group, {shard_of(bucket)}, {bucket})});
}

Handle Communicator::gather_shards(const at::Tensor& flat) {
  check_open();
  if (!connected() || flat.numel() == 0) {
    return {flat};
  }
  if (has_better_route(buckets_, flat) && world_ <= kMaxBroadcasts) {
    std::vector<Work> works;
    c10d::BroadcastOptions options;
    for (options.rootRank = 0; options.rootRank < world_; ++options.rootRank) {
      std::vector<at::Tensor> shard{flat.view({world_, -1})[options.rootRank]};
      works.push_back(buckets_.group->broadcast(shard, options));
    }
    return track(buckets_, flat, std::move(works));
  }
  const bool coalesced = !buckets_.can.needs_own_routes;
  return track(buckets_, flat, {all_gather(*buckets_.group, {shard_of(flat)}, {flat}, coalesced)});
}

Handle Communicator::swap_shards(const at::Tensor& flat) {
  const at::Tensor received = at::empty_like(flat);
  return track(buckets_, received, {all_to_all(*buckets_.group, flat, received)});
}

std::optional<c10::Stream> Communicator::side_stream(at::Device device) {
  if (!side_stream_ && !device.is_cpu()) {
    side_stream_ = high_priority_stream(device);
  }
  return side_stream_;
}

bool Communicator::busy() const {
  const auto reduction = latest_.lock();
  return reduction && !reduction->launched_all();
}

void Communicator::wait_until_free() const {
  if (busy()) {
    latest_.lock()->wait();
  }
}

bool Communicator::done(const Handle& handle) const {
  return std::all_of(handle.works.begin(), handle.works.end(), [&](const Work& work) {
    return handle.pollable && work->isCompleted();
  });
}

bool Communicator::succeeded(const Handle& handle) const {
  const auto failed = [](const Work& work) { return work->exception() != nullptr; };
  return done(handle) && !any_of(handle.works, failed);
}

void Communicator::wait_in_slices(c10d::Work& work, const Meanwhile& meanwhile) {
  const auto start = std::chrono::steady_clock::now();
  while (!work.isCompleted()) {
    const auto slice = meanwhile && meanwhile() ? kBusySlice : kIdleSlice;
    try {
      work.wait(slice);
    } catch (const std::exception&) {
      // Work::wait() reports the end of a slice by throwing. A real failure completes the work.
      if (!work.isCompleted()) {
        const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
        stall_.still_waiting(sync_, waited.count());
      }
    }
  }
}

at::Tensor Communicator::wait(const Handle& handle, const Meanwhile& meanwhile) {
  // Waiting twice is harmless, as after a Ctrl-C between the wait and the caller's note of it.
  for (const Work& work : handle.works) {
    check_open();
    if (handle.pollable) {
      wait_in_slices(*work, meanwhile);
    }
    try {
      work->wait();
    } catch (const std::exception& error) {
      stall_.failed(sync_, error.what());
      throw;
    }
    erase_where(unfinished_, [&work](const auto& entry) { return entry.first == work; });
  }
  if (handle.versions && handle.versions->received.defined()) {
    reduce(*handle.versions);
  }
  return handle.tensor;
}

void Communicator::close() {
  static auto* const abandoned = new std::vector<c10::intrusive_ptr<torch::CustomClassHolder>>;
  for (const auto& [work, of_agreement] : unfinished_) {
    if (auto* const hierarchical = dynamic_cast<HierarchicalMax*>(work.get())) {
      hierarchical->abort();
    }
    if ((of_agreement ? agreements_can_ : buckets_.can).polls && work->isCompleted()) {
      continue;
    }
    abandoned->push_back(work);
    if (of_agreement) {
      abandoned->insert(abandoned->end(), agreements_.begin(), agreements_.end());
    } else {
      abandoned->push_back(buckets_.group);
    }
  }
  unfinished_.clear();
  spare_scratch_.clear();
  buckets_ = {};
  agreements_.clear();
}

} // namespace gradbuf
