// gradbuf's collectives for one process group. It has a back end for buckets, and others for
// agreements.
#pragma once

#include "comm/bucket_reduction.h"
#include "torch_internals/collectives.h"

namespace gradbuf {

// Note [Gloo's own routes]
// Gloo's all-reduce is a ring of 2(n - 1) hops however small the tensor, its reduce-scatter is an
// all-reduce of a copy, and its all-gather copies everything twice. For CPU tensors, an all-to-all
// and a local reduction take the place of the first two, and broadcasts that of the third.

bool worth_sending_to_all(const at::Tensor& tensor, int ranks);
// How many of the elements from `begin` to `end` each rank owns.
std::vector<int64_t> overlaps(const Bounds& bounds, int64_t begin, int64_t end);

// Every rank's version of `result`, one after another, which are still to be reduced into it.
struct Versions {
  at::Tensor result, received;
  c10d::ReduceOp::RedOpType op;
  // The memory behind a small exchange.
  at::Tensor scratch;
};

// Collectives in flight. Without a process group there are none, and it is complete.
struct Handle {
  at::Tensor tensor;
  std::vector<Work> works;
  bool pollable = false;
  std::shared_ptr<Versions> versions;
};

// What a back end can do.
struct Abilities {
  // Waiting for a collective holds up the current stream, and never the host.
  bool waits_on_stream = false;
  // A collective can be polled, and waited for in slices.
  bool polls = false;
  // See Note [Gloo's own routes].
  bool needs_own_routes = false;
};

struct Backend {
  Group group;
  Abilities can;
};

// Who takes part in a collective: all ranks, those of this rank's node, or the rank of each node
// that has this rank's index there.
enum class Among { kAll, kNode, kPeers };

// For ranks that lie on several nodes, with equally many on each.
struct Nodes {
  Group node, peers;
  // All ranks, by their index in `node` and then by that in `peers`. On the buckets' device, and on
  // the host.
  at::Tensor ranks_by_index,
      on_host = ranks_by_index.defined() ? ranks_by_index.cpu() : at::Tensor();
};

// Python's StallMonitor.
struct StallCallbacks {
  // Called a few times a second during a wait. Throws on Ctrl-C and when time is up.
  std::function<void(int64_t sync, double seconds)> still_waiting;
  // Throws an error that names the missing ranks.
  std::function<void(int64_t sync, const std::string& cause)> failed;
};

class Communicator {
 public:
  // Does other work during a wait, and returns whether there will be more.
  using Meanwhile = std::function<bool()>;

  // A single rank with no process group.
  Communicator() = default;
  // `agreements`: one group of all ranks, or the levels of a HierarchicalMax.
  Communicator(
      Backend buckets,
      std::vector<Group> agreements,
      Abilities agreements_can,
      at::Device agreement_device,
      bool needs_one_order,
      StallCallbacks stall);

  int rank() const {
    return rank_;
  }
  int world() const {
    return world_;
  }
  int64_t collectives() const {
    return collectives_;
  }
  void next_sync() {
    ++sync_;
  }

  void connect_nodes(Nodes nodes) {
    nodes_ = std::move(nodes);
  }
  bool knows_nodes() const {
    return static_cast<bool>(nodes_.node);
  }
  const at::Tensor& ranks_by_index() const {
    return nodes_.ranks_by_index;
  }
  int rank_by_index(int position) const {
    return static_cast<int>(nodes_.on_host.const_data_ptr<int64_t>()[position]);
  }

  // Collectives are ordered after the current stream's work. None waits until the communicator is
  // free, since the running reduction calls them too. Any other caller must wait_until_free().
  Handle sum(const at::Tensor& bucket, Among among = Among::kAll);
  Handle maximum(const at::Tensor& message);

  // A rank's shard is its equal part of a flat tensor. These three work in place.
  at::Tensor shard_of(const at::Tensor& flat, Among among = Among::kAll) const;
  // Only the shard need hold the sum afterwards.
  Handle sum_shards(const at::Tensor& bucket, Among among = Among::kAll);
  Handle gather_shards(const at::Tensor& flat, Among among = Among::kAll);
  // The result holds every rank's version of this rank's shard.
  Handle swap_shards(const at::Tensor& flat, Among among);

  // The result holds what each rank has sent to this one.
  Handle swap_parts(const at::Tensor& sent, Splits splits);

  // These work in place on shards of unequal sizes, among all ranks.
  Handle sum_uneven_shards(const at::Tensor& bucket, const Bounds& bounds);
  Handle gather_uneven_shards(const at::Tensor& flat, const Bounds& bounds);
  // Fills each rank's uneven shard from the ranks' equal ones.
  Handle recut_shards(const at::Tensor& flat, const Bounds& bounds);

  bool connected() const {
    return static_cast<bool>(buckets_.group);
  }
  bool hierarchical() const {
    return agreements_.size() > 1;
  }
  // See Note [One launch order].
  bool needs_one_order() const {
    return needs_one_order_;
  }
  bool waits_on_stream() const {
    return buckets_.can.waits_on_stream;
  }
  // Whether the host can see a collective end without waiting for it.
  bool shows_progress() const {
    return world_ == 1 || buckets_.can.polls || buckets_.can.waits_on_stream;
  }
  // For work that follows a collective and must not hold up backward. Nothing on a CPU.
  std::optional<c10::Stream> side_stream(at::Device device);

  // A reduction may launch further collectives when its first completes, as PowerSGD does, and
  // until it has, the communicator is busy. With NCCL all are enqueued at once, so on a GPU neither
  // the host nor the stream waits here.
  void follow(const std::shared_ptr<BucketReduction>& reduction) {
    latest_ = reduction;
  }
  bool busy() const;
  void wait_until_free() const;

  // Never blocks. False also where only waiting could tell.
  bool done(const Handle& handle) const;
  bool succeeded(const Handle& handle) const;
  // For a wait of the caller's own. Throws on Ctrl-C, and when the group's time is up.
  void still_waiting(double seconds) const {
    if (stall_.still_waiting) {
      stall_.still_waiting(sync_, seconds);
    }
  }
  // On a GPU, makes the current stream wait and not the host. Returns the reduced tensor.
  at::Tensor wait(const Handle& handle, const Meanwhile& meanwhile = nullptr);

  // Note [Abandoned collectives]
  // Destroying a group joins its threads, and one inside an unmatched collective stays there until
  // the timeout. Such a group and its work are therefore leaked. Afterwards a single rank goes on
  // as if it had no process group, and any other raises when it would communicate.
  void close();

 private:
  using Rooted = Work (*)(c10d::ProcessGroup&, Tensors, int root);

  void check_open() const;
  Backend backend(Among among) const;
  Handle start(const Backend& over, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);
  Handle exchange(
      const Backend& over, const at::Tensor& sent, Versions versions, Splits splits = {});
  // One collective for each shard that is not empty, with its owner as the root.
  Handle from_each_owner(
      const Backend& over, const at::Tensor& flat, const Bounds& bounds, Rooted collective);
  at::Tensor scratch(size_t bytes);
  void reduce(Versions& versions);
  Handle track(const Backend& over, at::Tensor tensor, std::vector<Work> works);
  void wait_in_slices(c10d::Work& work, const Meanwhile& meanwhile);

  Backend buckets_;
  Nodes nodes_;
  std::vector<Group> agreements_;
  Abilities agreements_can_;
  bool needs_one_order_ = false;
  at::Device agreement_device_ = at::kCPU;
  StallCallbacks stall_;
  std::vector<std::pair<Work, Backend>> unfinished_;
  std::vector<at::Tensor> spare_scratch_;
  std::weak_ptr<BucketReduction> latest_;
  std::optional<c10::Stream> side_stream_;
  int rank_ = 0, world_ = 1;
  int64_t sync_ = 0, collectives_ = 0;
};

} // namespace gradbuf
