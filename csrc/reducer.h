// One wrapper's slots and buckets. The Sequencer decides when each step here happens, and holds the
// lock meanwhile.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>

#include "agreement.h"
#include "bucket.h"
#include "hooks.h"
#include "late.h"
#include "record.h"
#include "window.h"

namespace gradbuf {

class Reducer {
 public:
  enum class Life {
    kLive,
    kRetired,  // the wrapper is gone, but a round may still need the buckets
    kReleased, // only the sizes are left, for the agreement's layout
  };
  enum class Pass {
    kNone,
    kReading, // of `.grad` alone: no gradient will come
    kLocal,
    kSync,
  };
  enum class Joining { kNo, kDivideByWorld, kDivideByActive };
  // What some slots' `.grad`s hold between passes. The last three say whether any is so.
  struct Grads {
    bool left_local = false;
    bool present = false;
    bool changed = false;  // replaced or edited since the last pass
    bool assigned = false; // a new gradient, which no backward has made
  };

  // `truth` is that of all slots. `divisor`: what a sum over the ranks is divided by. `wire`: the
  // dtype in which it travels.
  Reducer(
      std::vector<Slot> slots,
      Truth truth,
      int64_t divisor,
      at::ScalarType wire,
      at::Device device,
      std::shared_ptr<Kernel> kernel,
      std::unique_ptr<WrapperHost> host);

  // Python sets these without the lock.
  std::atomic<bool> require_sync{true};
  // Overrules the forward. It lasts until the next backward, forward or finish.
  std::atomic<bool> sync_next_backward{false};
  std::atomic<bool> has_comm_hook{false};
  std::atomic<bool> has_buffers{false};
  std::atomic<bool> sharded{false};
  std::atomic<Joining> joining{Joining::kNo};
  // A checksum of what a stepping optimizer must have in common with those of the other ranks, or
  // 0. Each round's opening says whether the ranks that gave one differ.
  std::atomic<int32_t> step_terms{0};
  std::atomic<bool> step_terms_differ{false};
  // A wrapper with experts has two reducers; see Note [Experts follow].
  Route companion;
  bool experts = false;

  Life life() const {
    return life_;
  }
  Pass pass() const {
    return pass_;
  }
  WrapperHost& host() {
    return *host_;
  }
  std::deque<Bucket>& buckets() {
    return buckets_;
  }
  const SyncRecord& record() const {
    return record_;
  }
  int64_t passes() const {
    return passes_;
  }

  int64_t backwards() const {
    return backwards_;
  }
  const Route& route() const {
    return route_;
  }
  const std::vector<Tap>& taps() const {
    return taps_;
  }
  Slot& slot(size_t index) {
    return slots_.at(index);
  }

  // Returns the slots' `main_grad`s. Offsets are in elements from the start of `flat`.
  std::vector<at::Tensor> add_bucket(
      const at::Tensor& flat,
      const std::vector<size_t>& slots,
      const std::vector<int64_t>& offsets);
  std::vector<at::Tensor> refill_bucket(
      size_t index, const at::Tensor& flat, const std::vector<int64_t>& offsets);
  // Until refill_bucket() has been called for each, which the next pass sees to.
  void drop_memory();
  void attach(Route route, int world);
  void tap_parameters();
  void retire() {
    life_ = std::max(life_.load(), Life::kRetired);
  }
  void release();

  // Between passes; reducer_idle.cpp.
  void refuse_capture() const;
  bool trainable() const;
  bool has_unsynced_gradients() const;
  Grads grads(const std::vector<size_t>& slots) const;
  // torch.autograd.grad() has reached an output.
  void note_differentiated() {
    differentiated_ = true;
  }
  bool take_sync_request() {
    return sync_next_backward.exchange(false);
  }
  void prepare_forward();
  void mark_output(const at::Tensor& output, bool sync);
  void zero();
  // Call when all ranks have finished a step: `main_grad` then shows what was done to `.grad`.
  void catch_up_with_grad();
  // Turns the results of a sync back into this rank's sums, to which the user may then add.
  void resume_local_sums();
  // Needs no lock. Optimizers that step with no pass between them count once.
  void count_update() {
    updates_ += passes_at_update_.exchange(passes_) != passes_;
  }
  // Call on all ranks at once.
  void restart_counts() {
    zeroings_ = 0;
    counts_next_zeroing_ = false;
    updates_ = 0;
    passes_at_update_ = passes_.load();
  }

  // A pass: one backward, or this rank's share in a round that it has no backward for;
  // reducer_pass.cpp.
  bool accumulates_in_running_graph() const;
  bool in_running_graph() const;
  void open_for_backward();
  // Returns whether a local pass has now become a syncing one.
  bool sync_if_nested_graph_asks();
  // `in_backward`: gradients may still come.
  void join_round(bool in_backward);
  void join_to_abort();
  void reached_output() {
    queue_.follow_current_stream();
  }
  void before_accumulate(size_t slot);
  // Returns the slot's bucket. `clock` counts the gradients of this backward.
  Bucket* after_accumulate(size_t slot, bool had_gradient, int32_t clock);
  void put_back_grads_hidden_by(int task);
  void check_direct_writes();
  void close_locally();
  void abandon_pass();

  // The round; reducer_round.cpp.
  void rehearse(Link& link);
  void send(size_t bucket, Bucket::State when, Link& link);
  Agreement::Shape shape() const {
    return {buckets_.size(), slots_.size()};
  }
  void describe(const Section& section, int rank, Kind kind);
  void place_newly_trainable(const Section& section);
  void send_late(const Section& section, Link& link);
  void receive(Link& link);
  void make_up_for_joined(int joined);
  void close_synced(const Section& section, SyncRecord round);

 private:
  int64_t divisor() const {
    // torch's comm hooks divide by the number of ranks themselves.
    return pass_ == Pass::kSync && !has_comm_hook ? shares_.divisor : 1;
  }
  at::ScalarType grad_dtype(size_t slot) const;
  void require_memory();
  void retire_kept_stand_ins();
  void place_provisionally(size_t slot);
  void place_unfrozen_writers();
  void open(Pass pass, bool before_any_layer);
  void expect_gradients(bool cautious);
  void check_direct_write(size_t slot);
  void take_direct_write(size_t slot, bool had_gradient, at::Tensor& grad);
  void start_sum(Bucket& bucket, Link& link);
  void finish_sum(Bucket& bucket, Link& link);
  template <typename Used>
  void publish(Used used);

  std::vector<Slot> slots_;
  Truth truth_;
  std::vector<Tap> taps_;
  std::vector<Forecast> forecasts_;
  // Null for a parameter that was frozen at the last sync.
  std::vector<Bucket*> bucket_of_;
  // A deque, so that a new bucket does not move the others.
  std::deque<Bucket> buckets_;
  Shares shares_;
  at::ScalarType wire_;
  WriteQueue queue_;
  std::unique_ptr<WrapperHost> host_;
  Route route_;

  std::atomic<Life> life_{Life::kLive};
  std::atomic<int64_t> passes_{0}, backwards_{0}, passes_at_update_{0};
  std::atomic<int32_t> updates_{0};
  OutputMarks marks_;
  Window window_ = Window::kEmpty;
  bool differentiated_ = false; // since the last pass
  // Under Note [main_grad rules] no optimizer is seen, and zero() is what marks a step.
  int32_t zeroings_ = 0;
  bool counts_next_zeroing_ = true;
  Feeders feeders_;
  CarriedMean carried_;
  // Whether the forecasts have seen a backward.
  bool has_history_ = false;
  SyncRecord record_;

  Pass pass_ = Pass::kNone;
  int opening_task_ = -1;
  // The last graph that was asked whether it syncs, and whether the pass began without a forward.
  int asked_task_ = -1;
  bool flag_decides_ = false;
  int64_t launches_at_open_ = 0;
  std::optional<LateGradients> late_;
};

// `used(i)`: whether slot i gets a `.grad`.
template <typename Used>
void Reducer::publish(Used used) {
  queue_.flush();
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].placed()) {
      slots_[i].publish(used(i), grad_dtype(i), queue_);
    }
  }
  queue_.flush();
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].placed()) {
      slots_[i].settle(pass_ == Pass::kReading ? slots_[i].reduced() : pass_ == Pass::kSync);
    }
    if (opening_task_ != -1) {
      forecasts_[i].close();
    }
  }
  has_history_ = has_history_ || std::any_of(buckets_.begin(), buckets_.end(), [](const Bucket& b) {
                   return b.filled_at > 0;
                 });
  window_ = pass_ == Pass::kLocal ? Window::kUnsynced : Window::kSynced;
  differentiated_ = false;
  pass_ = Pass::kNone;
}

} // namespace gradbuf
