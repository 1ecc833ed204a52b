// A window is the time from one zeroing of the gradients to the next.
#pragma once

#include <vector>

#include "slot.h"

namespace gradbuf {

// Ranks that sync in different windows have lost step with each other.
class Window {
 public:
  // The number of the window that the next gradient belongs to.
  int32_t next(const std::vector<Slot>& slots) const;
  // Returns whether a new window began.
  bool enter(const std::vector<Slot>& slots);
  void left(bool synced) {
    state_ = synced ? State::kSynced : State::kUnsynced;
  }
  void end(const std::vector<Slot>& slots);
  // Call on all ranks at once.
  void restart_count() {
    number_ = 0;
    counted_ = false;
  }
  bool unsynced() const {
    return state_ == State::kUnsynced;
  }
  bool synced() const {
    return state_ == State::kSynced;
  }

 private:
  enum class State { kEmpty, kUnsynced, kSynced };

  // Whether the gradients that were last published have been used or zeroed.
  bool over(const std::vector<Slot>& slots) const;

  State state_ = State::kEmpty;
  int32_t number_ = 0;
  bool counted_ = true;
};

// A second sync in one window relies on every rank holding the earlier mean. A joined rank sends
// none, so under join() the others remember it, to make up for the missing shares.
class CarriedMean {
 public:
  void remember(const std::vector<Slot>& slots);
  void drop_zeroed(const std::vector<Slot>& slots);
  void add_to(const std::vector<Slot>& slots, double share) const;
  void clear() {
    means_.clear();
  }

 private:
  std::vector<std::pair<size_t, at::Tensor>> means_;
};

} // namespace gradbuf
