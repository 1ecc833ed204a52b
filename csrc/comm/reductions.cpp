// gradbuf's ways of reducing a bucket.
#include <ATen/ATen.h>

#include "comm/communicator.h"
#include "torch_internals/streams.h"

namespace gradbuf {
namespace {

// An all-reduce or a reduce-scatter in place, which `handle` has started.
class PlainReduction final : public BucketReduction {
 public:
  PlainReduction(at::Tensor bucket, Handle handle, Communicator& comm)
      : bucket_(std::move(bucket)), comm_(comm), handle_(std::move(handle)) {}

  bool free_scratch(bool may_wait) override {
    // An error is left for wait(), whose caller marks the group as broken.
    if (handle_.versions && (may_wait || comm_.succeeded(handle_))) {
      wait();
    }
    return !handle_.versions;
  }

  at::Tensor wait() override {
    comm_.wait(handle_);
    handle_ = Handle();
    return bucket_;
  }

 private:
  at::Tensor bucket_;
  Communicator& comm_;
  Handle handle_;
};

// Sums in fp32, though the bucket travels in 16 bits. Each rank receives everyone's version of its
// shard and adds them up. Unless sharded, the sums are then gathered, rounded again.
class CompressedReduction final : public BucketReduction {
 public:
  CompressedReduction(
      at::Tensor bucket, at::ScalarType wire, bool sharded, Among among, Communicator& comm)
      : bucket_(std::move(bucket)),
        sharded_(sharded),
        among_(among),
        comm_(comm),
        stream_(comm.side_stream(bucket_.device())) {
    if (stream_) {
      // For the writes that filled the bucket.
      make_wait(*stream_, current_stream(bucket_.device()));
    }
    const c10::OptionalStreamGuard guard(stream_);
    {
      const c10::InferenceMode writable_later(false);
      compressed_ = bucket_.to(wire);
    }
    handle_ = comm_.swap_shards(compressed_, among_);
    while (comm_.waits_on_stream() && phase_ != Phase::kOver) {
      advance();
    }
  }

  bool launched_all() override {
    if (phase_ == Phase::kSwapping && comm_.done(handle_)) {
      advance();
    }
    return phase_ != Phase::kSwapping;
  }

  // Whether wait() would return at once. Never blocks.
  bool arrived() {
    return launched_all() && comm_.done(handle_);
  }

  at::Tensor wait() override {
    while (phase_ != Phase::kOver) {
      advance();
    }
    if (stream_) {
      // Keeps the reader from seeing the bucket before its sum.
      make_wait(current_stream(bucket_.device()), *stream_);
    }
    return bucket_;
  }

 private:
  enum class Phase { kSwapping, kGathering, kOver };

  void advance() {
    const c10::OptionalStreamGuard guard(stream_);
    const at::Tensor received = comm_.wait(handle_);
    handle_ = Handle();
    if (phase_ == Phase::kSwapping) {
      at::Tensor shard = comm_.shard_of(bucket_, among_);
      at::sum_out(shard, received.view({-1, shard.numel()}), 0, /*keepdim=*/false, at::kFloat);
      if (!sharded_) {
        comm_.shard_of(compressed_, among_).copy_(shard);
        handle_ = comm_.gather_shards(compressed_, among_);
        phase_ = Phase::kGathering;
        return;
      }
    } else {
      // This rank's own shard too, so that all ranks hold the same values.
      bucket_.copy_(received);
    }
    compressed_.reset();
    phase_ = Phase::kOver;
  }

  at::Tensor bucket_, compressed_;
  bool sharded_;
  Among among_;
  Communicator& comm_;
  // All device work is on this stream, which therefore owns the 16-bit copies too.
  std::optional<c10::Stream> stream_;
  Phase phase_ = Phase::kSwapping;
  Handle handle_;
};

// A 16-bit wire between the nodes only. The ranks of a node first reduce-scatter in fp32, so that
// each element leaves the node once and not once for each rank. Each rank then reduces its part
// with its peers. Unless sharded, the node gathers the parts.
class NodeFirstReduction final : public BucketReduction {
 public:
  NodeFirstReduction(at::Tensor bucket, at::ScalarType wire, bool sharded, Communicator& comm)
      : bucket_(std::move(bucket)),
        parts_(bucket_),
        wire_(wire),
        sharded_(sharded),
        comm_(comm),
        stream_(comm.side_stream(bucket_.device())) {
    if (stream_) {
      // For the writes that filled the bucket.
      make_wait(*stream_, current_stream(bucket_.device()));
    }
    const c10::OptionalStreamGuard guard(stream_);
    if (sharded_) {
      // A rank's part must be the shards that it and its peers own.
      const c10::InferenceMode writable_later(false);
      parts_ = bucket_.view({comm_.world(), -1}).index_select(0, comm_.ranks_by_index()).view({-1});
    }
    handle_ = comm_.sum_shards(parts_, Among::kNode);
    while (comm_.waits_on_stream() && phase_ != Phase::kOver) {
      advance();
    }
  }

  bool launched_all() override {
    if (phase_ == Phase::kSummingInNode && comm_.done(handle_)) {
      advance();
    }
    if (phase_ == Phase::kCrossing && crossing_->arrived()) {
      advance();
    }
    return phase_ > Phase::kCrossing;
  }

  at::Tensor wait() override {
    while (phase_ != Phase::kOver) {
      advance();
    }
    if (stream_) {
      // Keeps the reader from seeing the bucket before its sum.
      make_wait(current_stream(bucket_.device()), *stream_);
    }
    return bucket_;
  }

 private:
  enum class Phase { kSummingInNode, kCrossing, kGatheringInNode, kOver };

  void advance() {
    const c10::OptionalStreamGuard guard(stream_);
    comm_.wait(handle_);
    handle_ = Handle();
    if (phase_ == Phase::kSummingInNode) {
      crossing_.emplace(
          comm_.shard_of(parts_, Among::kNode), wire_, sharded_, Among::kPeers, comm_);
      phase_ = Phase::kCrossing;
    } else if (phase_ == Phase::kCrossing) {
      const at::Tensor part = crossing_->wait();
      if (sharded_) {
        comm_.shard_of(bucket_).copy_(comm_.shard_of(part, Among::kPeers));
      } else {
        handle_ = comm_.gather_shards(bucket_, Among::kNode);
      }
      crossing_.reset();
      parts_.reset();
      phase_ = sharded_ ? Phase::kOver : Phase::kGatheringInNode;
    } else {
      phase_ = Phase::kOver;
    }
  }

  at::Tensor bucket_, parts_;
  at::ScalarType wire_;
  bool sharded_;
  Communicator& comm_;
  // All device work is on this stream, which therefore owns the reordered copy too.
  std::optional<c10::Stream> stream_;
  Phase phase_ = Phase::kSummingInNode;
  Handle handle_;
  std::optional<CompressedReduction> crossing_;
};

// Uneven shards on a 16-bit wire. The ranks sum equal shards, or one owner would receive a whole
// bucket from every rank. They then hand the sums to their owners, in fp32.
class RecutReduction final : public BucketReduction {
 public:
  RecutReduction(at::Tensor bucket, at::ScalarType wire, Bounds bounds, Communicator& comm)
      : bucket_(std::move(bucket)),
        bounds_(std::move(bounds)),
        comm_(comm),
        stream_(comm.side_stream(bucket_.device())),
        even_(launch_reduction(bucket_, wire, /*sharded=*/true, /*uneven=*/{}, comm)) {
    if (comm_.waits_on_stream()) {
      hand_over();
    }
  }

  bool launched_all() override {
    // A sharded reduction on a 16-bit wire is over once it has nothing more to launch.
    if (even_ && even_->launched_all()) {
      hand_over();
    }
    return !even_;
  }

  at::Tensor wait() override {
    if (even_) {
      hand_over();
    }
    {
      // The copy that was sent belongs to this stream, which may reuse it only afterwards.
      const c10::OptionalStreamGuard guard(stream_);
      comm_.wait(handle_);
    }
    if (stream_) {
      // Keeps the reader from seeing the bucket before its sum.
      make_wait(current_stream(bucket_.device()), *stream_);
    }
    return bucket_;
  }

 private:
  void hand_over() {
    const c10::OptionalStreamGuard guard(stream_);
    even_->wait();
    even_.reset();
    handle_ = comm_.recut_shards(bucket_, bounds_);
  }

  at::Tensor bucket_;
  Bounds bounds_;
  Communicator& comm_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<BucketReduction> even_;
  Handle handle_;
};

} // namespace

std::shared_ptr<BucketReduction> launch_reduction(
    const at::Tensor& bucket,
    at::ScalarType wire,
    bool sharded,
    const Bounds& uneven,
    Communicator& comm) {
  const bool narrows = wire != at::kFloat && bucket.scalar_type() == at::kFloat;
  if (!narrows || !comm.connected() || bucket.numel() == 0) {
    Handle handle = !uneven.empty() ? comm.sum_uneven_shards(bucket, uneven)
        : sharded                   ? comm.sum_shards(bucket)
                                    : comm.sum(bucket);
    return std::make_shared<PlainReduction>(bucket, std::move(handle), comm);
  }
  if (!uneven.empty()) {
    return std::make_shared<RecutReduction>(bucket, wire, uneven, comm);
  }
  if (comm.knows_nodes()) {
    return std::make_shared<NodeFirstReduction>(bucket, wire, sharded, comm);
  }
  return std::make_shared<CompressedReduction>(bucket, wire, sharded, Among::kAll, comm);
}

} // namespace gradbuf
