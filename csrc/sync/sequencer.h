// Drives all wrappers of one process group and device, so that their collectives have one order.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <mutex>

#include "sync/sync.h"
#include "torch_internals/backward_watch.h"

namespace gradbuf {

// Every public method takes the lock and may then need the GIL, so callers must not hold the GIL.
class Sequencer final : public TaskListener {
 public:
  using Enrolled = std::pair<std::shared_ptr<Sequencer>, std::shared_ptr<Member>>;

  Sequencer(Communicator comm, at::Device device);

  // Returns whether the wrapper has anything to train.
  bool prepare_forward(Member& member);
  void mark_outputs(Member& member, const std::vector<at::Tensor>& outputs);

  // Autograd calls these during backward.
  void on(GradEvent event, Member& member, size_t slot);
  bool take(Member& member, size_t slot, const at::Tensor& grad);
  void task_ended(const All& listeners) override;
  void outer_task_resumed() override;
  void task_died(int task) override;

  void add(const std::shared_ptr<Member>& member);
  // Collective over the dense reducer's group. `experts` is one of ours.
  void pair(const std::shared_ptr<Member>& experts, const std::shared_ptr<Member>& dense);
  void retire(Member& member);
  // Lets go of the communicators, and returns whether all collectives had been matched. What needs
  // no other rank still works.
  bool disconnect();
  // Removes all hooks, too.
  void shut_down();

  // Raises, naming `call`, unless the reducer is between passes. Then runs `act` under the lock.
  void while_idle(const Member& member, const char* call, c10::function_ref<void()> act);
  // Runs `act(communicator)` under the lock.
  template <typename Act>
  auto locked(Act act) {
    const Entry entry(*this);
    return act(comm_);
  }
  void wait(const Handle& handle);

  // Syncs without a backward. Takes dense reducers, and returns whether any rank has joined.
  // For the flags, see Note [Going ahead]. All ranks must give the same `seals`.
  static bool finish(const std::vector<Enrolled>& members, bool trusts_seal, bool seals);
  void abort(Member& member);
  // Ends a sync that a failed backward left open. Call before any other collective.
  void abort_failed_sync();
  void serve_as_joined();
  void leave_join(Member& member, bool served);

 private:
  enum class Phase {
    kIdle,
    kLocal,   // in a backward that has not asked for a sync
    kSyncing, // other ranks count on our collectives
    kBroken,  // a sync could not be completed, so collectives no longer match
  };
  class Entry {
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
  class AcrossGroups;

  static bool inside_backward() {
    return running_task() != kNoTask;
  }
  std::shared_ptr<Sequencer> self() {
    return std::static_pointer_cast<Sequencer>(shared_from_this());
  }
  static void end_backward_across_groups(const All& listeners);
  void check_not_broken() const;
  void check_usable(const Member& member) const;
  void require_idle(const Member& member, const char* call);
  void recover();
  void accumulate(Member& member, size_t slot, const at::Tensor* offered, bool had_gradient);
  void reached_output(Member& member);
  void reached_custom_function();
  void enter_backward(Member& member);
  void enter_paired(const Member& member);
  void begin_sync(SyncReason reason);
  void go_ahead();
  void read_unread_opening();
  void take_up_sync(SyncReason reason);
  bool start_ending_backward();
  void start_closing();
  bool launch_what_is_ready();
  Sync::Outcome close(const Communicator::Meanwhile& serve_others);
  void announce(const Sync::Outcome& outcome);
  void run_sync(SyncReason reason);
  void become_idle();
  template <typename Step>
  auto or_break(Step&& step);

  // Sequencers are made by collective calls, so all ranks number shared ones in the same order.
  int64_t number_;
  const at::Device device_;
  // Recursive, since Python's collector may delete a wrapper in the middle of one of our callbacks.
  std::recursive_mutex mutex_;
  int depth_ = 0;

  Communicator comm_;
  Roster roster_;
  Timetable::History history_;
  Patience patience_;
  BackwardWatch watch_;
  Phase phase_ = Phase::kIdle;
  std::optional<Sync> sync_;
  // See Note [Going ahead].
  bool sealed_ = false;
  std::optional<std::pair<Opening, Handle>> unread_;
  int32_t gradients_seen_ = 0;
  std::string broken_by_;
};

} // namespace gradbuf
