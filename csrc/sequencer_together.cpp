// What spans process groups: the end of a backward, finish_grad_sync() and abort_step(). Each
// starts everything, for all groups, before it waits for anything.
#include <algorithm>

#include "sequencer.h"

namespace gradbuf {

// Takes sequencers through the same steps, in the order that all ranks share. An error in one group
// must not leave the ranks of another waiting, so it is held back until the others are through.
class Sequencer::Together {
 public:
  explicit Together(std::vector<std::shared_ptr<Sequencer>> sequencers)
      : sequencers_(std::move(sequencers)) {
    std::sort(sequencers_.begin(), sequencers_.end(), [](const auto& a, const auto& b) {
      return a->number_ < b->number_;
    });
    sequencers_.erase(std::unique(sequencers_.begin(), sequencers_.end()), sequencers_.end());
  }

  static Together of(const std::vector<Member>& members) {
    std::vector<std::shared_ptr<Sequencer>> sequencers;
    for (const Member& member : members) {
      sequencers.push_back(member.first);
    }
    return Together(std::move(sequencers));
  }

  bool empty() const {
    return sequencers_.empty();
  }

  // Keeps the sequencers for which `step` returns true.
  template <typename Step>
  void keep_if(Step step) {
    std::vector<std::shared_ptr<Sequencer>> kept;
    for (const auto& sequencer : sequencers_) {
      try {
        const Entry entry(*sequencer);
        if (step(*sequencer)) {
          kept.push_back(sequencer);
        }
      } catch (...) {
        error_ = error_ ? error_ : std::current_exception();
      }
    }
    sequencers_ = std::move(kept);
  }

  // A round without a backward. `again(outcome)`: whether that group needs another.
  template <typename Again>
  void run_round(Kind kind, Again again) {
    keep_if([kind](Sequencer& sequencer) {
      sequencer.take_up_round(kind);
      return true;
    });
    keep_if([](Sequencer& sequencer) {
      sequencer.start_closing();
      return true;
    });
    keep_if([&again](Sequencer& sequencer) { return again(sequencer.close()); });
    rethrow();
  }

  void rethrow() const {
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

 private:
  std::vector<std::shared_ptr<Sequencer>> sequencers_;
  std::exception_ptr error_;
};

void Sequencer::task_ended(std::vector<std::shared_ptr<Sequencer>> sequencers) {
  Together together(std::move(sequencers));
  together.keep_if([](Sequencer& sequencer) { return sequencer.start_ending_backward(); });
  together.keep_if([](Sequencer& sequencer) {
    sequencer.close();
    return false;
  });
  together.rethrow();
}

bool Sequencer::finish(const std::vector<Member>& members) {
  // First for all: it would take a pass that we open for one that a failed backward left.
  for (const auto& [sequencer, reducer] : members) {
    sequencer->check_idle(*reducer, "optimizer.step() or finish_grad_sync()");
  }
  std::vector<int64_t> passes;
  for (const auto& [sequencer, reducer] : members) {
    const Entry entry(*sequencer);
    passes.push_back(reducer->passes());
    if (reducer->has_unsynced_gradients()) {
      reducer->join_round(/*in_backward=*/false);
    }
  }
  bool aborted = false, joined = false;
  for (Together together = Together::of(members); !together.empty() && !aborted;) {
    together.run_round(Kind::kFinish, [&](const Round::Outcome& outcome) {
      aborted = aborted || !outcome.aborted_by.empty();
      joined = joined || outcome.peers_joined;
      return outcome.peers_in_backward;
    });
  }
  for (size_t i = 0; i < members.size() && !aborted; ++i) {
    const auto& [sequencer, reducer] = members[i];
    const Entry entry(*sequencer);
    if (live(*reducer) && reducer->passes() == passes[i]) {
      reducer->catch_up_with_grad();
    }
  }
  return joined;
}

void Sequencer::abort(const std::vector<Member>& members) {
  for (const auto& [sequencer, reducer] : members) {
    const Entry entry(*sequencer);
    sequencer->check_usable(*reducer);
    TORCH_CHECK(
        sequencer->depth_ == 1 && !inside_backward(),
        "gradbuf: abort_step() is not possible inside backward.");
    for (const auto& other : sequencer->roster_.reducers) {
      const bool in_step = other == reducer || other->pass() != Reducer::Pass::kNone;
      if (in_step && other->pass() != Reducer::Pass::kSync && live(*other)) {
        // Zeroing first leaves nothing in `.grad` for the pass to object to.
        other->zero();
        other->join_round(/*in_backward=*/false);
      }
    }
  }
  Together::of(members).run_round(Kind::kAbort, [](const Round::Outcome&) { return false; });
}

} // namespace gradbuf
