// One sync of a process group. Every rank issues the same collectives in the same order:
//
//   1. if the group has several wrappers, an opening message that says which take part;
//   2. their buckets, in the agreed order, each as soon as it and those before it are full;
//   3. the agreement, at the end of backward;
//   4. what the agreement adds: buckets of other wrappers, of parameters that have become
//      trainable, late gradients, and module buffers.
//
// A rank that has no backward sends 1 and 3, and learns from them which buckets it owes.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reducer.h"

namespace gradbuf {

struct BucketRef {
  Reducer* reducer;
  size_t index;

  Bucket& bucket() const {
    return reducer->buckets()[index];
  }
};

// What the ranks of a group have agreed on. It changes only at points that all of them pass.
struct Roster {
  std::vector<std::shared_ptr<Reducer>> reducers;
  std::vector<BucketRef> order;
};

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

  Round(Kind kind, Roster& roster, Link& link, at::Device device);

  void change_kind(Kind kind) {
    kind_ = kind;
  }
  // During backward; never blocks. `touched` has just had a gradient, or is null.
  void advance(const Bucket* touched);
  // Starts all that can be started without waiting.
  void start_closing();
  Outcome close();

 private:
  bool scheduled(const Reducer& reducer) const;
  void schedule(const std::vector<Reducer*>& reducers, bool in_backward);
  void read_opening(bool in_backward);
  void send_agreement();
  void send_next(Bucket::State when);
  void collect(bool waiting);
  std::string disagreement(const Section& section) const;
  void learn_order();
  void schedule_new_buckets(Reducer& reducer, const Section& section);
  void drop_retired();

  Kind kind_;
  Roster& roster_;
  Link& link_;
  at::Device device_;
  int64_t collectives_at_start_;

  std::optional<Transfer> opening_;
  std::vector<Reducer*> scheduled_;
  std::vector<BucketRef> plan_;
  size_t next_ = 0, collected_ = 0;
  // The furthest place in the plan at which a gradient has filled a bucket.
  size_t furthest_full_ = 0;

  Agreement agreement_;
  std::optional<Transfer> closing_;
  std::shared_ptr<Stopwatch> exposed_;
};

} // namespace gradbuf
