// A reducer as its process group sees it, and the group's list of them.
#pragma once

#include <map>

#include "reducer/reducer.h"
#include "sync/agreement.h"
#include "sync/record.h"

namespace gradbuf {

class Sequencer;

class Member final : public Reducer, public GradListener {
 public:
  using Reducer::Reducer;

  std::weak_ptr<Sequencer> sequencer;
  // A wrapper with experts has two reducers; see Note [Experts follow].
  std::weak_ptr<Member> paired;
  bool experts = false;
  SyncRecord record;

  void on(GradEvent event, size_t slot) override;
  bool take(size_t slot, const at::Tensor& grad) override;
  bool take_wish_to_sync() {
    return options.sync_next_backward.exchange(false) || has_unsynced_gradients();
  }

  // Writes this rank's part of the agreement.
  Standing describe(const Section& section, SyncReason reason) const;
  // Reads the result. Returns an error message if the ranks are not in step.
  std::string disagreement(const Section& section, const std::map<int, Standing>& by_rank) const;
  // `of_sync` has what is common to the sync's wrappers.
  void keep_record(const Use* uses, SyncRecord of_sync);
};

struct BucketRef {
  Member* member;
  size_t index;

  Bucket& bucket() const {
    return member->buffer.buckets[index];
  }
};

// What the ranks of a group have agreed on. It changes only at points that all of them pass.
struct Roster {
  std::vector<std::shared_ptr<Member>> members;
  std::vector<BucketRef> order;
};

} // namespace gradbuf
