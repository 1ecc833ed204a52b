// One sync of a process group. Every rank issues the same collectives in the same order:
//
//   1. the opening message, which says which wrappers take part. If none does, that is all;
//   2. their buckets, in the agreed order, each when the Pace lets it;
//   3. the agreement, at the end of backward;
//   4. what the agreement adds: buckets of other wrappers, of parameters that have become
//      trainable, late gradients, and module buffers.
//
// Note [Nothing waits for a peer's backward]
// A started collective spins until every rank has joined it, and backward may wait for it: in a
// comm hook, or in any device-wide wait. So a rank that has no backward sends its buckets as soon
// as 1 has named them, and goes on sending, for all its groups, while it waits for 3.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "opening.h"
#include "timetable.h"

namespace gradbuf {

class Round {
 public:
  struct Outcome {
    bool peers_in_backward = false;
    bool peers_joined = false;
    std::vector<int> aborted_by;
    std::vector<std::shared_ptr<Reducer>> took_part;
    // If not empty, the ranks disagree. All of them know, and have dropped their gradients.
    std::string fault;

    bool dropped() const {
      return !aborted_by.empty() || !fault.empty();
    }
  };

  // `history` is null unless Note [One launch order] applies.
  Round(
      Kind kind,
      Roster& roster,
      Link& link,
      at::Device device,
      Timetable::History* history,
      std::function<void()> at_custom_function);

  Kind kind() const {
    return kind_;
  }
  void change_kind(Kind kind) {
    kind_ = kind;
  }
  // The wrappers that are known to take part.
  const std::vector<Reducer*>& scheduled() const {
    return scheduled_;
  }

  // During backward. `touched` has just had a gradient, or is null.
  void advance(Stop stop, Bucket* touched);
  void start_closing();
  // After that: starts all that can be started without waiting. Returns whether anything is left.
  bool send_what_is_ready();
  // `serve_others` does the same for the rank's other groups.
  Outcome close(const Link::Meanwhile& serve_others);

 private:
  bool is_scheduled(const Reducer& reducer) const;
  void schedule(const std::vector<Reducer*>& reducers, bool in_backward);
  void read_opening(bool in_backward);
  void send_next(Bucket::State when);
  void collect(bool waiting);
  Outcome settle();
  std::string disagreement(Reducer& reducer, const Section& section) const;
  void learn_order();
  void schedule_new_buckets(Reducer& reducer, const Section& section);
  void end_passes();
  void drop_retired(const std::function<bool(size_t)>& retired);

  Kind kind_;
  Roster& roster_;
  Link& link_;
  at::Device device_;
  int64_t collectives_at_start_;

  std::vector<Reducer*> scheduled_;
  std::vector<BucketRef> plan_;
  size_t next_ = 0, collected_ = 0;
  std::unique_ptr<Pace> pace_;

  std::optional<Opening> opening_;
  // Until it has been read.
  std::optional<Transfer> opening_in_flight_;
  std::optional<Agreement> agreement_;
  std::optional<Transfer> closing_;
  std::shared_ptr<Stopwatch> exposed_;
};

} // namespace gradbuf
