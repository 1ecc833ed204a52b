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
#pragma once

#include "sync/opening.h"
#include "sync/roll_call.h"
#include "sync/timetable.h"

namespace gradbuf {

class Sync {
 public:
  struct Outcome {
    bool peers_in_backward = false;
    bool peers_joined = false;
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
  void start_roll_call();
  void launch_next(Bucket::State when);
  void free_scratch(bool may_wait);
  Outcome finalize();
  void receive(const std::vector<std::pair<Member*, Section>>& wanted, bool keep, int joined);
  void learn_order();
  void schedule_new_buckets(Member& member, const Section& section);
  void end_passes();
  void drop_retired(const std::function<bool(size_t)>& retired);

  Roster& roster_;
  Communicator& comm_;
  at::Device device_;
  int64_t collectives_at_start_;

  std::vector<BucketRef> plan_;
  size_t next_ = 0, freed_ = 0;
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
