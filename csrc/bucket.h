// A run of slots that is reduced by one collective.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "forecast.h"
#include "host.h"
#include "link.h"

namespace gradbuf {

struct Bucket {
  enum class State { kFilling, kLeftEarly, kLeftAtEnd };

  at::Tensor flat;
  std::vector<size_t> slots;
  std::string label;
  // Its place in the order of the running round.
  size_t position = 0;

  State state = State::kFilling;
  int firm_waits = 0, guessed_waits = 0;
  int32_t filled_at = 0;
  // The slot that the bucket waited for last.
  std::optional<size_t> held_by;
  Transfer transfer;
  std::shared_ptr<StagedTransfer> staged;

  bool left() const {
    return state != State::kFilling;
  }
  bool full() const {
    return firm_waits == 0 && guessed_waits == 0;
  }
  void count(Wait wait, int change) {
    firm_waits += wait == Wait::kFirm ? change : 0;
    guessed_waits += wait == Wait::kGuess ? change : 0;
  }
  void reopen() {
    state = State::kFilling;
    firm_waits = guessed_waits = filled_at = 0;
    held_by.reset();
  }
};

} // namespace gradbuf
