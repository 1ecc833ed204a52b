// Drives all wrappers of one process group and device, so that their collectives have one order.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/graph_task.h>

#include <memory>
#include <mutex>
#include <optional>

#include "backward_watch.h"
#include "round.h"

namespace gradbuf {

// Every public method takes the lock and may then need the GIL, so callers must not hold the GIL.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  using Member = std::pair<std::shared_ptr<Sequencer>, std::shared_ptr<Reducer>>;

  Sequencer(Link link, at::Device device);

  // From Python.
  void add(const std::shared_ptr<Reducer>& reducer);
  // Collective over the dense reducer's group. `experts` is one of ours.
  void pair(Reducer& experts, Reducer& dense);
  void retire(Reducer& reducer);
  // Lets go of the communicators, and returns whether all collectives had been matched. What needs
  // no other rank still works.
  bool disconnect();
  // Removes all hooks, too.
  void shut_down();
  // Ends a round that a failed backward left open. Call before any other collective.
  void abort_failed_round();
  // Returns whether the wrapper has anything to train.
  bool prepare_forward(Reducer& reducer);
  void mark_outputs(Reducer& reducer, const std::vector<at::Tensor>& outputs);
  void zero(Reducer& reducer);
  // Raises unless the reducer is between passes, where Python may change its settings.
  void check_idle(const Reducer& reducer, const std::string& call);
  void drop_memory(Reducer& reducer);
  void catch_up_with_grad(Reducer& reducer);
  void resume_local_sums(Reducer& reducer);
  // Sends what a backward will, where that connects something. Collective.
  void rehearse(Reducer& reducer);
  // These two take dense reducers. finish() returns whether any rank has joined.
  static bool finish(const std::vector<Member>& members);
  void abort(Reducer& reducer);
  void serve_as_joined();
  void leave_join(Reducer& reducer, bool served);
  SyncRecord record(const Reducer& reducer);

  // For optimizers, right after a finish() that all ranks were in. Both work in place.
  Transfer sum(const at::Tensor& tensor);
  Transfer gather_shards(const at::Tensor& flat);
  void wait(const Transfer& transfer);

  // From autograd.
  void reached_output(Reducer& reducer);
  void reached_new_accumulator(Reducer& reducer);
  void before_accumulate(Reducer& reducer, size_t slot);
  void after_accumulate(Reducer& reducer, size_t slot, bool had_gradient);
  void reached_custom_function();
  void resume();
  void task_died(int task);
  static void task_ended(std::vector<std::shared_ptr<Sequencer>> sequencers);

 private:
  enum class Phase {
    kIdle,
    kLocal,  // in a backward that has not asked for a sync
    kRound,  // other ranks count on our collectives
    kBroken, // a round could not be completed, so collectives no longer match
  };
  class Entry;
  class Together;

  void check_not_broken() const;
  void check_usable(const Reducer& reducer) const;
  void require_idle(const Reducer& reducer, const char* call);
  void recover();
  void enter_backward(Reducer& reducer);
  void enter_companion(const Reducer& reducer);
  void begin_round(Kind kind);
  void take_up_round(Kind kind);
  bool start_ending_backward();
  void start_closing();
  bool send_what_is_ready();
  Round::Outcome close(const Link::Meanwhile& serve_others);
  void announce(const Round::Outcome& outcome);
  void run_round(Kind kind);
  void become_idle();
  template <typename Step>
  void or_break(Step&& step);

  // Sequencers are made by collective calls, so all ranks number shared ones in the same order.
  int64_t number_;
  const at::Device device_;
  // Recursive, since Python's collector may delete a wrapper in the middle of one of our callbacks.
  std::recursive_mutex mutex_;
  int depth_ = 0;

  Link link_;
  Roster roster_;
  Timetable::History history_;
  BackwardWatch watch_;
  Phase phase_ = Phase::kIdle;
  std::optional<Round> round_;
  int32_t clock_ = 0;
  std::string broken_by_;
};

class Sequencer::Entry {
 public:
  explicit Entry(Sequencer& sequencer) : sequencer_(sequencer), lock_(sequencer.mutex_) {
    ++sequencer_.depth_;
  }
  ~Entry() {
    --sequencer_.depth_;
  }

 private:
  Sequencer& sequencer_;
  std::lock_guard<std::recursive_mutex> lock_;
  // Hooks run with grad mode on under create_graph=True, and callbacks on any device's thread.
  at::NoGradGuard no_grad_;
  c10::DeviceGuard device_{sequencer_.device_};
};

inline bool live(const Reducer& reducer) {
  return reducer.life() == Reducer::Life::kLive;
}

inline bool inside_backward() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

} // namespace gradbuf
