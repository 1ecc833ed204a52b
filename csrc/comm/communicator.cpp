#include "comm/communicator.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <chrono>
#include <thread>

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
// A thread that sleeps takes longer to wake than a small message takes to arrive, and may wake on
// another core, without its cache.
constexpr std::chrono::milliseconds kStayAwake{2};

void stay_awake_for(c10d::Work& work, const Communicator::Meanwhile& meanwhile) {
  const auto end = std::chrono::steady_clock::now() + kStayAwake;
  while (!work.isCompleted() && std::chrono::steady_clock::now() < end) {
    if (meanwhile) {
      meanwhile();
    }
    std::this_thread::yield();
  }
}

// See Note [Gloo's own routes].
bool has_better_route(const Backend& over, const at::Tensor& tensor) {
  return over.can.needs_own_routes && tensor.is_cpu() && over.group->getSize() > 1;
}

Bounds even_bounds(int64_t numel, int ranks) {
  Bounds bounds;
  for (int rank = 0; rank <= ranks; ++rank) {
    bounds.push_back(numel / ranks * rank);
  }
  return bounds;
}

at::Tensor shard_at(const at::Tensor& flat, const Bounds& bounds, int rank) {
  return flat.slice(0, bounds.at(rank), bounds.at(rank + 1));
}

} // namespace

std::vector<int64_t> overlaps(const Bounds& bounds, int64_t begin, int64_t end) {
  std::vector<int64_t> counts;
  for (size_t rank = 0; rank + 1 < bounds.size(); ++rank) {
    counts.push_back(
        std::clamp(bounds[rank + 1], begin, end) - std::clamp(bounds[rank], begin, end));
  }
  return counts;
}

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

Backend Communicator::backend(Among among) const {
  check_open();
  if (among == Among::kAll) {
    return buckets_;
  }
  return {among == Among::kNode ? nodes_.node : nodes_.peers, buckets_.can};
}

Handle Communicator::sum(const at::Tensor& bucket, Among among) {
  const Backend over = backend(among);
  if (!connected() || bucket.numel() == 0 || (world_ == 1 && over.can.needs_own_routes)) {
    return {bucket};
  }
  return start(over, bucket, c10d::ReduceOp::SUM);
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
  const int ranks = over.group->getSize();
  if (has_better_route(over, tensor) && worth_sending_to_all(tensor, ranks)) {
    const at::Tensor memory = scratch(2 * ranks * tensor.nbytes());
    const at::Tensor halves = memory.view(tensor.scalar_type()).view({2, ranks, -1});
    return exchange(over, halves[0].copy_(tensor.view({-1})), {tensor, halves[1], op, memory});
  }
  return track(over, tensor, {all_reduce(*over.group, {tensor}, op)});
}

Handle Communicator::exchange(
    const Backend& over, const at::Tensor& sent, Versions versions, Splits splits) {
  Handle handle = track(
      over, versions.result, {all_to_all(*over.group, sent, versions.received, std::move(splits))});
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
  const at::Tensor by_rank = std::exchange(versions.received, at::Tensor())
                                 .view({flat.numel() > 0 ? -1 : 0, flat.numel()});
  for (int64_t rank = 1; rank < by_rank.size(0); ++rank) {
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
    unfinished_.emplace_back(work, over);
  }
  collectives_ += static_cast<int64_t>(works.size());
  return {std::move(tensor), std::move(works), over.can.polls};
}

at::Tensor Communicator::shard_of(const at::Tensor& flat, Among among) const {
  const Group group = backend(among).group;
  const int64_t numel = flat.numel() / (group ? group->getSize() : 1);
  return flat.narrow(0, group ? group->getRank() * numel : 0, numel);
}

Handle Communicator::sum_shards(const at::Tensor& bucket, Among among) {
  const Backend over = backend(among);
  // Gloo's own reduce-scatter cannot be polled.
  if (!connected() || bucket.numel() == 0 ||
      (over.can.needs_own_routes && !has_better_route(over, bucket))) {
    return sum(bucket, among);
  }
  const at::Tensor shard = shard_of(bucket, among);
  if (over.can.needs_own_routes) {
    return exchange(over, bucket, {shard, at::empty_like(bucket), c10d::ReduceOp::SUM});
  }
  return track(over, bucket, {reduce_scatter(*over.group, {shard}, {bucket})});
}

Handle Communicator::gather_shards(const at::Tensor& flat, Among among) {
  const Backend over = backend(among);
  if (!connected() || flat.numel() == 0) {
    return {flat};
  }
  if (const int ranks = over.group->getSize();
      has_better_route(over, flat) && ranks <= kMaxBroadcasts) {
    return from_each_owner(over, flat, even_bounds(flat.numel(), ranks), broadcast_from);
  }
  const bool coalesced = !over.can.needs_own_routes;
  return track(over, flat, {all_gather(*over.group, {shard_of(flat, among)}, {flat}, coalesced)});
}

Handle Communicator::swap_shards(const at::Tensor& flat, Among among) {
  const Backend over = backend(among);
  const at::Tensor received = at::empty_like(flat);
  return track(over, received, {all_to_all(*over.group, flat, received)});
}

Handle Communicator::swap_parts(const at::Tensor& sent, Splits splits) {
  const Backend over = backend(Among::kAll);
  const at::Tensor received = sent.new_empty({c10::sum_integers(splits.received)});
  return track(over, received, {all_to_all(*over.group, sent, received, std::move(splits))});
}

Handle Communicator::from_each_owner(
    const Backend& over, const at::Tensor& flat, const Bounds& bounds, Rooted collective) {
  std::vector<Work> works;
  for (int owner = 0; owner < over.group->getSize(); ++owner) {
    if (bounds.at(owner) < bounds.at(owner + 1)) {
      works.push_back(collective(*over.group, {shard_at(flat, bounds, owner)}, owner));
    }
  }
  return track(over, flat, std::move(works));
}

// On a ring, a reduce for each owner sends the bytes of one reduce-scatter. Gloo's sends more.
Handle Communicator::sum_uneven_shards(const at::Tensor& bucket, const Bounds& bounds) {
  const Backend over = backend(Among::kAll);
  if (over.can.waits_on_stream) {
    return from_each_owner(over, bucket, bounds, reduce_to);
  }
  if (!bucket.is_cpu()) {
    return sum(bucket);
  }
  const at::Tensor shard = shard_at(bucket, bounds, rank_);
  const at::Tensor received = at::empty({world_ * shard.numel()}, bucket.options());
  return exchange(
      over, bucket, {shard, received, c10d::ReduceOp::SUM},
      {overlaps(bounds, 0, bucket.numel()), std::vector<int64_t>(world_, shard.numel())});
}

Handle Communicator::gather_uneven_shards(const at::Tensor& flat, const Bounds& bounds) {
  return from_each_owner(backend(Among::kAll), flat, bounds, broadcast_from);
}

Handle Communicator::recut_shards(const at::Tensor& flat, const Bounds& bounds) {
  const Backend over = backend(Among::kAll);
  const Bounds even = even_bounds(flat.numel(), world_);
  // A copy, since this rank's two shards may overlap.
  const at::Tensor sent = shard_at(flat, even, rank_).clone();
  Splits splits{
      overlaps(bounds, even[rank_], even[rank_ + 1]),
      overlaps(even, bounds.at(rank_), bounds.at(rank_ + 1))};
  const at::Tensor received = shard_at(flat, bounds, rank_);
  return track(over, sent, {all_to_all(*over.group, sent, received, std::move(splits))});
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
      // A large one needs the core more than we do.
      if (worth_sending_to_all(handle.tensor, world_)) {
        stay_awake_for(*work, meanwhile);
      }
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
  for (const auto& [work, over] : unfinished_) {
    if (auto* const hierarchical = dynamic_cast<HierarchicalMax*>(work.get())) {
      hierarchical->abort();
    }
    if (over.can.polls && work->isCompleted()) {
      continue;
    }
    abandoned->push_back(work);
    if (contains(agreements_, over.group)) {
      abandoned->insert(abandoned->end(), agreements_.begin(), agreements_.end());
    } else {
      abandoned->push_back(over.group);
    }
  }
  unfinished_.clear();
  spare_scratch_.clear();
  buckets_ = {};
  nodes_.node = nodes_.peers = Group();
  agreements_.clear();
}

} // namespace gradbuf
