// Opens and closes the passes over one wrapper's Buffer. The Sequencer decides when each call here
// happens, and holds the lock meanwhile.
#pragma once

#include "comm/communicator.h"
#include "reducer/carried_mean.h"
#include "reducer/pass.h"
#include "reducer/staging.h"
#include "reducer/step_clock.h"
#include "reducer/sync_policy.h"

namespace gradbuf {

class Reducer {
 public:
  enum class Life {
    kLive,
    kRetired, // the wrapper is gone, but a sync may still need the buckets
    kClosed,
  };
  // What some slots' `.grad`s hold between passes. The last three say whether any is so.
  struct Grads {
    bool left_local = false;
    bool present = false;
    bool changed = false;  // replaced or edited since the last pass
    bool assigned = false; // a new gradient, which no backward has made
  };

  // `publishes_grad`: the slots are GradSlots. `divisor`: what a sum over the ranks is divided by.
  // `wire`: the dtype in which it travels.
  Reducer(Buffer buffer, bool publishes_grad, int64_t divisor, at::ScalarType wire);

  Options options;
  Buffer buffer;
  StepClock clock;
  std::optional<Pass> pass;
  // Under shard_grads.
  std::optional<Staging> staging;
  std::atomic<Life> life{Life::kLive};
  // torch.autograd.grad() has reached an output since the last pass.
  bool differentiated = false;

  bool live() const {
    return life == Life::kLive;
  }
  bool in_pass(Pass::Kind kind) const {
    return pass && pass->kind == kind;
  }
  bool syncing() const {
    return in_pass(Pass::Kind::kSync);
  }
  // Of the kernel, since the last pass opened.
  int64_t launches() const {
    return buffer.queue.launches() - launches_at_open_;
  }

  void attach(std::weak_ptr<GradListener> listener, int world);
  void hook_parameters();
  void close();

  // Between passes.
  void refuse_capture() const;
  bool trainable() const;
  bool has_unsynced_gradients() const;
  // See Note [Early syncs].
  bool edited_since_early_sync() const;
  Grads grads(const std::vector<size_t>& slots) const;
  void prepare_forward();
  void mark_output(const at::Tensor& output) {
    policy_.outputs.add(output, options.require_sync, listener_);
  }
  void zero();
  // The next pass allocates again.
  void deallocate() {
    zero();
    buffer.deallocate();
  }
  // Call when all ranks have finished a step: `main_grad` then shows what was done to `.grad`.
  void catch_up_with_grad();
  // Turns the results of a sync back into this rank's sums, to which the user may then add.
  void resume_local_sums();

  // Opening a pass.
  bool accumulates_in_running_graph() const;
  bool in_running_graph() const;
  void open_for_backward();
  // Returns whether a local pass has now become a syncing one.
  bool sync_if_nested_graph_asks();
  // For a sync that this rank's backward, if it has one, has not asked for.
  void open_for_sync(bool in_backward);
  void open_to_abort();

  // During a sync.
  void launch(size_t bucket, Bucket::State when, Communicator& comm);
  // `uses`, here and below, is by slot and the maximum over the ranks.
  void allocate_unfrozen(const Use* uses) {
    buffer.allocate_unfrozen(uses, {averaging_, /*before_any_layer=*/true, differentiated});
  }
  // Waits for the buckets. With `uses`, also reduces the late gradients.
  void receive(Communicator& comm, const Use* uses = nullptr);
  // Reduces zeros once for each bucket size, so that NCCL connects outside backward. Collective.
  void rehearse(Communicator& comm);

  // Closing a pass. `joined`: the number of ranks that have no data left.
  void close_locally();
  // `complete`: no rank is still accumulating.
  void close_synced(const Use* uses, int joined, bool complete);
  // When all ranks drop their gradients at once.
  void drop_step();
  void abandon_pass();

 private:
  // Note [Early syncs]
  // Beside a wrapper with shard_grads, a rank that is through with its microbatches has this one
  // synced while others are still accumulating. Their `.grad` then holds more than their own sum,
  // so until the last sync an edit of it is a fault, as in Note [Lineage].
  enum class EarlySync { kNone, kMade, kEditedSince };

  bool is_up_to_date() const;
  void open(Pass::Kind kind, bool before_any_layer);
  void expect_gradients(bool has_forward);
  void allocate_unfrozen_writers();
  void read_outer_grads() const;
  void publish(const Use* uses);

  const bool publishes_grad_;
  const at::ScalarType wire_;
  Averaging averaging_;
  SyncPolicy policy_;
  std::weak_ptr<GradListener> listener_;
  LastPass last_pass_ = LastPass::kNone;
  EarlySync early_sync_ = EarlySync::kNone;
  CarriedMean carried_;
  // Whether the forecasts have seen a backward.
  bool has_history_ = false;
  int64_t launches_at_open_ = 0;
};

} // namespace gradbuf
