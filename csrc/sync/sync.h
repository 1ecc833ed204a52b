// One sync of a process group. Every rank issues the same collectives in the same order:
//
//   1. the opening message, which says which wrappers take part. If none does, that is all;
//   2. their buckets, in the agreed order, each when the LaunchPolicy allows;
//   3. the agreement, at the end of backward;
//   4. what the agreement adds: buckets of other wrappers, of parameters that have become
//      trainable, late gradients, and module buffers. After an abort, under join() or before an
//      error, a RollCall comes first.
//
// Note [Nothing waits for a peer's backward]
// A started collective spins until every rank has joined it, and backward may wait for it: in a
// comm hook, or in any device-wide wait. So a rank that has no backward launches its buckets as
// soon as 1 has named them, and goes on doing so, for all its groups, while it waits for 3.
//
// Note [Going ahead]
// A finish may *seal* the group: until the optimizer's step, no rank is to have new gradients. The
// step then sends its opening message and does not wait for it. So that a rank that breaks the seal
// cannot have its buckets paired with the step's collectives, it launches none before it has read
// that message, and it raises if any rank has gone ahead. A finish that keeps the seal sends
// nothing at all, so none of the user's code may run between it and the one that sealed.
//
// Note [Microbatches]
// Under shard_grads every backward is a sync, and ranks may run different numbers of them. A sync
// is the *last* only if no rank is accumulating, that is, in a backward under no_sync(). A rank
// that is through with its own, or has aborted, serves the others' syncs until the last one, just
// as it would have waited in the only sync without shard_grads. Aborts and faults take effect
// there.
#pragma once

#include "sync/opening.h"
#include "sync/pool.h"
#include "sync/roll_call.h"
#include "sync/timetable.h"

namespace gradbuf {

class Sync {
 public:
  struct Outcome {
    bool peers_in_backward = false;
    bool peers_joined = false;
    // See Note [Microbatches].
    bool last = true;
    // Why this rank must take part in another sync at once, if it must.
    std::optional<SyncReason> goes_on;
    std::vector<int> aborted_by;
    std::vector<std::shared_ptr<Member>> took_part;
    // If not empty, the ranks disagree. All of them know, and have dropped their gradients.
    std::string fault;

    bool dropped() const {
      return !aborted_by.empty() || !fault.empty();
    }
  };

  // `history` is null unless Note [One launch order] applies.
  Sync(
      SyncReason reason,
      Roster& roster,
      Communicator& comm,
      at::Device device,
      bool sealed,
      Patience& patience,
      Timetable::History* history,
      std::function<void()> at_custom_function);

  SyncReason reason;
  // The wrappers that are known to take part.
  std::vector<Member*> scheduled;

  // In place of all that follows, for SyncReason::kGoingAhead.
  std::pair<Opening, Handle> leave_unread() const {
    return {*opening_, *opening_in_flight_};
  }

  // During backward. `touched` has just had a gradient, or is null.
  void advance(GraphPoint point, Bucket* touched);
  void start_closing();
  // After that: starts all that can be started without waiting. Returns whether anything is left.
  bool launch_what_is_ready();
  // `serve_others` does the same for the rank's other groups.
  Outcome close(const Communicator::Meanwhile& serve_others);

 private:
  void schedule(const std::vector<Member*>& members, bool in_backward);
  void read_opening(bool in_backward);
  void read_agreement();
  void launch_early();
  void keep_within_pool();
  void start_roll_call();
  void launch_next(Bucket::State when);
  void free_scratch(bool may_wait);
  Outcome finalize();
  void receive(
      const std::vector<std::pair<Member*, Section>>& wanted, bool keep, int joined, bool last);
  void learn_order();
  void schedule_new_buckets(Member& member, const Section& section);
  void end_passes();
  void drop_retired(const std::function<bool(size_t)>& retired);

  Roster& roster_;
  Communicator& comm_;
  at::Device device_;
  Patience& patience_;
  int64_t collectives_at_start_;
  // On any rank. If not, no StagedSlot holds a gradient.
  bool any_in_backward_;

  std::vector<BucketRef> plan_;
  // How many of them are launched, have freed their scratch, and have left the pool.
  size_t next_ = 0, freed_ = 0, drained_ = 0;
  // The elements whose buckets a full pool has launched before them.
  int64_t made_late_ = 0;
  std::unique_ptr<LaunchPolicy> policy_;

  std::optional<Opening> opening_;
  // Until it has been read.
  std::optional<Handle> opening_in_flight_;
  std::optional<Agreement> agreement_;
  std::optional<Handle> closing_;
  bool agreed_ = false;
  // This rank's, by wrapper.
  std::vector<Standing> standings_;
  std::optional<RollCall> roll_call_;
  std::optional<Handle> roll_call_in_flight_;
  std::shared_ptr<Stopwatch> exposed_;
};

} // namespace gradbuf
