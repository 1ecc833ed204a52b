// Drives all wrappers of one process group and device, so that their collectives have one order.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "backward_watch.h"
#include "round.h"

namespace gradbuf {

// Every public method takes the lock and may then need the GIL, so callers must not hold the GIL.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  Sequencer(Link link, at::Device device);

  // From Python.
  void add(const std::shared_ptr<Reducer>& reducer);
  void retire(Reducer& reducer);
  // Returns whether all collectives had been matched.
  bool shut_down();
  // Ends a round that a failed backward left open. Call before any other collective.
  void abort_failed_round();
  // Returns whether the wrapper has anything to train.
  bool prepare_forward(Reducer& reducer);
  void mark_outputs(Reducer& reducer, const std::vector<at::Tensor>& outputs);
  void zero(Reducer& reducer);
  void finish(Reducer& reducer);
  void abort(Reducer& reducer);
  void serve_as_joined();
  void leave_join(Reducer& reducer, bool served);
  SyncRecord record(const Reducer& reducer);

  // From autograd.
  void reached_output(Reducer& reducer);
  void reached_new_accumulator(Reducer& reducer);
  void before_accumulate(Reducer& reducer, size_t slot);
  void after_accumulate(Reducer& reducer, size_t slot, bool had_gradient);
  void resume();
  static void task_ended(std::vector<std::shared_ptr<Sequencer>> sequencers);

 private:
  enum class Phase {
    kIdle,
    kLocal,  // in a backward that has not asked for a sync
    kRound,  // other ranks count on our collectives
    kBroken, // a round could not be completed, so collectives no longer match
  };
  class Entry;

  void check_usable(const Reducer& reducer) const;
  void require_idle(const Reducer& reducer, const char* call);
  void recover();
  void enter_backward(Reducer& reducer);
  void begin_round(Kind kind);
  bool start_ending_backward();
  void start_closing();
  Round::Outcome close();
  Round::Outcome run_round(Kind kind);
  void become_idle();
  template <typename Step>
  void or_break(Step&& step);

  // Sequencers are made by collective calls, so all ranks number shared ones in the same order.
  const int64_t number_;
  const at::Device device_;
  // Recursive, since Python's collector may delete a wrapper in the middle of one of our callbacks.
  std::recursive_mutex mutex_;
  int depth_ = 0;

  Link link_;
  Roster roster_;
  BackwardWatch watch_;
  Phase phase_ = Phase::kIdle;
  std::optional<Round> round_;
  int32_t clock_ = 0;
  std::string broken_by_;
};

} // namespace gradbuf
