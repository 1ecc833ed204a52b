// What spans process groups: the end of a backward, finish_grad_sync() and abort_step(). Each
// starts everything, for all groups, before it waits for anything.
//
// Note [Experts follow]
// A wrapper's experts are reduced over smaller groups, which cannot tell what the others do. So the
// dense reducer decides: whenever it has taken part in a round, so must the experts, and they drop
// their gradients if it did.
#include <algorithm>
#include <limits>

#include "sequencer.h"

namespace gradbuf {
namespace {

template <typename Item>
bool contains(const std::vector<Item>& items, const Item& item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

// The wrapper's experts, if it has any.
std::vector<Sequencer::Member> experts_of(const Reducer& dense) {
  Sequencer::Member found{dense.companion.sequencer.lock(), dense.companion.reducer.lock()};
  if (dense.experts || !found.first || !found.second || !live(*found.second)) {
    return {};
  }
  return {found};
}

} // namespace

// Takes sequencers through the same steps, in the order that all ranks share. An error in one group
// must not leave the ranks of another waiting, so it is held back until the others are through.
class Sequencer::Together {
  using Sequencers = std::vector<std::shared_ptr<Sequencer>>;

 public:
  explicit Together(Sequencers sequencers) : sequencers_(in_order(std::move(sequencers))) {}

  static Together of(const std::vector<Member>& members) {
    Sequencers sequencers;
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
    Sequencers kept;
    for (const auto& sequencer : sequencers_) {
      attempt(*sequencer, [&] {
        if (step(*sequencer)) {
          kept.push_back(sequencer);
        }
      });
    }
    sequencers_ = std::move(kept);
  }

  // Starts closing a round without a backward.
  void start_round(Kind kind) {
    keep_if([kind](Sequencer& sequencer) {
      sequencer.take_up_round(kind);
      return true;
    });
    // Experts take their turn by number too, as on the ranks that have a backward.
    std::vector<const Sequencer*> begun;
    keep_if([&](Sequencer& sequencer) {
      for (const Sequencer* earlier : begun) {
        start_experts_of(*earlier, sequencer.number_);
      }
      sequencer.start_closing();
      begun.push_back(&sequencer);
      return true;
    });
  }

  // Closes the rounds, and keeps the sequencers that have peers in backward. Raises the first
  // error.
  std::vector<Round::Outcome> close_rounds() {
    const Sequencers started = std::exchange(sequencers_, {});
    open_.insert(open_.end(), started.begin(), started.end());
    std::vector<Round::Outcome> outcomes;
    for (Sequencers due; !(due = with_owing(open_)).empty();) {
      const std::shared_ptr<Sequencer> sequencer = due.front();
      const bool was_open = contains(open_, sequencer);
      const bool asked_for = contains(started, sequencer) && !contains(closed_, sequencer);
      open_.erase(std::remove(open_.begin(), open_.end(), sequencer), open_.end());
      const bool completed = attempt(*sequencer, [&] {
        if (!was_open) {
          start_owed_round(*sequencer, owed_);
        }
        outcomes.push_back(sequencer->close([&] { return serve_others(*sequencer); }));
        closed_.push_back(sequencer);
        settle_and_owe(outcomes.back());
        if (asked_for && outcomes.back().peers_in_backward) {
          sequencers_.push_back(sequencer);
        }
      });
      if (!completed) {
        forget_owed([&](const Owed& owed) { return owed.experts.first == sequencer; });
      }
    }
    const Sequencers closed = std::exchange(closed_, {});
    for (size_t i = 0; i < closed.size(); ++i) {
      attempt(*closed[i], [&] { closed[i]->announce(outcomes[i]); });
    }
    if (error_) {
      std::rethrow_exception(error_);
    }
    return outcomes;
  }

 private:
  struct Owed {
    Member experts;
    bool dropped;
  };

  static Sequencers in_order(Sequencers sequencers) {
    std::sort(sequencers.begin(), sequencers.end(), [](const auto& a, const auto& b) {
      return a->number_ < b->number_;
    });
    sequencers.erase(std::unique(sequencers.begin(), sequencers.end()), sequencers.end());
    return sequencers;
  }

  template <typename Step>
  bool attempt(Sequencer& sequencer, Step step) {
    try {
      const Entry entry(sequencer);
      step();
      return true;
    } catch (...) {
      error_ = error_ ? error_ : std::current_exception();
      return false;
    }
  }

  Sequencers with_owing(Sequencers sequencers) const {
    for (const Owed& owed : owed_) {
      sequencers.push_back(owed.experts.first);
    }
    return in_order(std::move(sequencers));
  }

  // See Note [Nothing waits for a peer's backward]. Returns whether anything is left to send.
  bool serve_others(Sequencer& closing) {
    start_experts_of(closing);
    bool more = false;
    const Sequencers others = open_;
    for (const auto& sequencer : others) {
      const bool served = attempt(*sequencer, [&] {
        more = sequencer->send_what_is_ready() || more;
        start_experts_of(*sequencer);
      });
      if (!served) {
        open_.erase(std::remove(open_.begin(), open_.end(), sequencer), open_.end());
      }
    }
    return more || open_.size() > others.size();
  }

  // By Note [Experts follow] they will be owed, and the other ranks are already sending them.
  void start_experts_of(
      const Sequencer& dense, int64_t below_number = std::numeric_limits<int64_t>::max()) {
    std::vector<Owed> coming;
    for (const Reducer* reducer : dense.round_->scheduled()) {
      for (const Member& experts : experts_of(*reducer)) {
        coming.push_back({experts, dense.round_->kind() == Kind::kAbort});
      }
    }
    for (const Owed& owed : coming) {
      const auto& sequencer = owed.experts.first;
      const bool met = sequencer.get() == &dense || contains(open_, sequencer) ||
          contains(closed_, sequencer) || contains(sequencers_, sequencer) ||
          sequencer->phase_ == Phase::kBroken;
      if (!met && sequencer->number_ < below_number &&
          attempt(*sequencer, [&] { start_owed_round(*sequencer, coming); })) {
        open_.push_back(sequencer);
      }
    }
  }

  static void start_owed_round(Sequencer& sequencer, const std::vector<Owed>& all_owed) {
    Kind kind = Kind::kFinish;
    for (const auto& [experts, dropped] : all_owed) {
      if (experts.first.get() == &sequencer) {
        sequencer.check_usable(*experts.second);
        kind = dropped ? Kind::kAbort : kind;
        dropped ? experts.second->join_to_abort()
                : experts.second->join_round(/*in_backward=*/false);
      }
    }
    sequencer.take_up_round(kind);
    sequencer.start_closing();
  }

  void settle_and_owe(const Round::Outcome& outcome) {
    const auto settled = [&](const Owed& owed) {
      return contains(outcome.took_part, owed.experts.second);
    };
    for (const Owed& owed : owed_) {
      if (owed.dropped && settled(owed)) {
        owed.experts.second->zero();
      }
    }
    forget_owed(settled);
    for (const auto& reducer : outcome.took_part) {
      for (const Member& experts : experts_of(*reducer)) {
        owed_.push_back({experts, outcome.dropped()});
      }
    }
  }

  template <typename Which>
  void forget_owed(Which which) {
    owed_.erase(std::remove_if(owed_.begin(), owed_.end(), which), owed_.end());
  }

  Sequencers sequencers_;
  // During close_rounds(): those whose round has started and is not yet being closed, and those
  // that have closed one.
  Sequencers open_, closed_;
  std::vector<Owed> owed_;
  std::exception_ptr error_;
};

void Sequencer::task_ended(std::vector<std::shared_ptr<Sequencer>> sequencers) {
  Together together(std::move(sequencers));
  together.keep_if([](Sequencer& sequencer) { return sequencer.start_ending_backward(); });
  together.close_rounds();
}

bool Sequencer::finish(const std::vector<Member>& members) {
  std::vector<Member> all = members;
  for (const Member& member : members) {
    const std::vector<Member> experts = experts_of(*member.second);
    all.insert(all.end(), experts.begin(), experts.end());
  }
  // First for all: it would take a pass that we open for one that a failed backward left.
  std::vector<int64_t> passes;
  for (const auto& [sequencer, reducer] : all) {
    sequencer->check_idle(*reducer, "optimizer.step() or finish_grad_sync()");
    passes.push_back(reducer->passes());
  }
  for (const auto& [sequencer, reducer] : members) {
    const Entry entry(*sequencer);
    bool wanted = reducer->take_sync_request() || reducer->has_unsynced_gradients();
    for (const Member& member : experts_of(*reducer)) {
      wanted =
          member.second->take_sync_request() || member.second->has_unsynced_gradients() || wanted;
    }
    if (wanted) {
      reducer->join_round(/*in_backward=*/false);
    }
  }
  bool aborted = false, joined = false;
  for (Together together = Together::of(members); !together.empty() && !aborted;) {
    together.start_round(Kind::kFinish);
    for (const Round::Outcome& outcome : together.close_rounds()) {
      aborted = aborted || !outcome.aborted_by.empty();
      joined = joined || outcome.peers_joined;
    }
  }
  for (size_t i = 0; i < all.size() && !aborted; ++i) {
    const auto& [sequencer, reducer] = all[i];
    const Entry entry(*sequencer);
    if (live(*reducer) && reducer->passes() == passes[i]) {
      reducer->catch_up_with_grad();
    }
  }
  return joined;
}

void Sequencer::abort(Reducer& reducer) {
  const Entry entry(*this);
  check_usable(reducer);
  TORCH_CHECK(
      depth_ == 1 && !inside_backward(), "gradbuf: abort_step() is not possible inside backward.");
  for (const auto& other : roster_.reducers) {
    if ((other.get() == &reducer || other->pass() != Reducer::Pass::kNone) && live(*other)) {
      other->join_to_abort();
    }
  }
  Together together({shared_from_this()});
  together.start_round(Kind::kAbort);
  together.close_rounds();
}

void Sequencer::abort_failed_round() {
  Together together({shared_from_this()});
  together.keep_if([](const Sequencer& self) {
    return self.phase_ == Phase::kRound && self.depth_ == 1 && !inside_backward();
  });
  together.start_round(Kind::kAbort);
  together.close_rounds();
}

} // namespace gradbuf
