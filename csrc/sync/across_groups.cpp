// What spans process groups: the end of such a backward, finish_grad_sync() and abort_step(). Each
// starts everything, for all groups, before it waits for anything.
//
// Note [Experts follow]
// A wrapper's experts are reduced over smaller groups, which cannot tell what the others do. So the
// dense reducer decides: whenever it has taken part in a sync, so must the experts, and they drop
// their gradients if it did.
#include "containers.h"
#include "sync/sequencer.h"

namespace gradbuf {
namespace {

// The wrapper's experts, if it has any.
std::vector<Sequencer::Enrolled> experts_of(const Member& dense) {
  const std::shared_ptr<Member> experts = dense.experts ? nullptr : dense.paired.lock();
  const auto sequencer = experts && experts->live() ? experts->sequencer.lock() : nullptr;
  if (!sequencer) {
    return {};
  }
  return {{sequencer, experts}};
}

} // namespace

// Takes sequencers through the same steps, in the order that all ranks share. An error in one group
// must not leave the ranks of another waiting, so it is held back until the others are through.
class Sequencer::AcrossGroups {
 public:
  using Sequencers = std::vector<std::shared_ptr<Sequencer>>;

  explicit AcrossGroups(Sequencers sequencers) : sequencers_(in_order(std::move(sequencers))) {}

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

  // Starts closing a sync without a backward.
  void start_sync(SyncReason reason) {
    keep_if([reason](Sequencer& sequencer) {
      sequencer.take_up_sync(reason);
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

  // Closes the syncs, keeps the sequencers that have peers in backward, and raises the first error.
  std::vector<Sync::Outcome> close_syncs() {
    const Sequencers started = std::exchange(sequencers_, {});
    open_.insert(open_.end(), started.begin(), started.end());
    std::vector<Sync::Outcome> outcomes;
    for (Sequencers due; !(due = with_owing(open_)).empty();) {
      const std::shared_ptr<Sequencer> sequencer = due.front();
      const bool was_open = contains(open_, sequencer);
      const bool asked_for = contains(started, sequencer) && !contains(closed_, sequencer);
      erase_where(open_, [&](const auto& other) { return other == sequencer; });
      const bool completed = attempt(*sequencer, [&] {
        if (!was_open) {
          start_owed_sync(*sequencer, owed_);
        }
        outcomes.push_back(sequencer->close([&] { return serve_others(*sequencer); }));
        closed_.push_back(sequencer);
        note_outcome(outcomes.back());
        if (asked_for && outcomes.back().peers_in_backward) {
          sequencers_.push_back(sequencer);
        }
      });
      if (!completed) {
        erase_where(owed_, [&](const Owed& owed) { return owed.experts.first == sequencer; });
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

  // As close_syncs(), and then serves the other ranks' syncs; see Note [Microbatches].
  void close_last_syncs() {
    for (std::vector<Sync::Outcome> outcomes = close_syncs();;) {
      std::optional<SyncReason> reason;
      Sequencers going_on;
      for (const Sync::Outcome& outcome : outcomes) {
        // Wanting them again makes sure of a last sync, even if no other rank has more to send.
        for (const auto& member : outcome.took_part) {
          const auto sequencer = member->sequencer.lock();
          if (outcome.goes_on && !member->experts && member->live() && sequencer) {
            reason = outcome.goes_on;
            attempt(*sequencer, [&] {
              reason == SyncReason::kAbort ? member->open_to_abort()
                                           : member->open_for_sync(/*in_backward=*/false);
            });
            going_on.push_back(sequencer);
          }
        }
      }
      if (!reason) {
        return;
      }
      sequencers_ = in_order(std::move(going_on));
      start_sync(*reason);
      outcomes = close_syncs();
    }
  }

 private:
  struct Owed {
    Enrolled experts;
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

  // See Note [Nothing waits for a peer's backward]. Returns whether anything is left to launch.
  bool serve_others(Sequencer& closing) {
    start_experts_of(closing);
    bool more = false;
    const Sequencers others = open_;
    for (const auto& sequencer : others) {
      const bool served = attempt(*sequencer, [&] {
        more = sequencer->launch_what_is_ready() || more;
        start_experts_of(*sequencer);
      });
      if (!served) {
        erase_where(open_, [&](const auto& other) { return other == sequencer; });
      }
    }
    return more || open_.size() > others.size();
  }

  // By Note [Experts follow] they will be owed, and the other ranks are already launching them.
  void start_experts_of(
      const Sequencer& dense, int64_t below_number = std::numeric_limits<int64_t>::max()) {
    std::vector<Owed> coming;
    for (const Member* member : dense.sync_->scheduled) {
      for (const Enrolled& experts : experts_of(*member)) {
        coming.push_back({experts, dense.sync_->reason == SyncReason::kAbort});
      }
    }
    for (const Owed& owed : coming) {
      const auto& sequencer = owed.experts.first;
      const bool met = sequencer.get() == &dense || contains(open_, sequencer) ||
          contains(closed_, sequencer) || contains(sequencers_, sequencer) ||
          sequencer->phase_ == Phase::kBroken;
      if (!met && sequencer->number_ < below_number &&
          attempt(*sequencer, [&] { start_owed_sync(*sequencer, coming); })) {
        open_.push_back(sequencer);
      }
    }
  }

  static void start_owed_sync(Sequencer& sequencer, const std::vector<Owed>& all_owed) {
    SyncReason reason = SyncReason::kFinish;
    for (const auto& [experts, dropped] : all_owed) {
      if (experts.first.get() == &sequencer) {
        sequencer.check_usable(*experts.second);
        reason = dropped ? SyncReason::kAbort : reason;
        dropped ? experts.second->open_to_abort()
                : experts.second->open_for_sync(/*in_backward=*/false);
      }
    }
    sequencer.take_up_sync(reason);
    sequencer.start_closing();
  }

  void note_outcome(const Sync::Outcome& outcome) {
    const auto settled = [&](const Owed& owed) {
      return contains(outcome.took_part, owed.experts.second);
    };
    for (const Owed& owed : owed_) {
      if (owed.dropped && settled(owed)) {
        owed.experts.second->zero();
      }
    }
    erase_where(owed_, settled);
    for (const auto& member : outcome.took_part) {
      for (const Enrolled& experts : experts_of(*member)) {
        owed_.push_back({experts, outcome.dropped()});
      }
    }
  }

  Sequencers sequencers_;
  // During close_syncs(): those whose sync has started and is not yet being closed, and those
  // that have closed one.
  Sequencers open_, closed_;
  std::vector<Owed> owed_;
  std::exception_ptr error_;
};

void Sequencer::end_backward_across_groups(const All& listeners) {
  AcrossGroups::Sequencers sequencers;
  for (const auto& listener : listeners) {
    sequencers.push_back(std::static_pointer_cast<Sequencer>(listener));
  }
  AcrossGroups groups(std::move(sequencers));
  groups.keep_if([](Sequencer& sequencer) { return sequencer.start_ending_backward(); });
  groups.close_last_syncs();
}

bool Sequencer::finish(const std::vector<Enrolled>& members, bool trusts_seal, bool seals) {
  std::vector<Enrolled> all = members;
  AcrossGroups::Sequencers dense;
  for (const Enrolled& member : members) {
    dense.push_back(member.first);
    const std::vector<Enrolled> experts = experts_of(*member.second);
    all.insert(all.end(), experts.begin(), experts.end());
  }
  // For all of them before any pass opens, since the check would clean that pass away as if a
  // failed backward had left it.
  std::vector<int64_t> passes;
  for (const auto& [sequencer, member] : all) {
    sequencer->while_idle(*member, "optimizer.step() or finish_grad_sync()", [] {});
    passes.push_back(member->clock.passes);
  }
  bool ahead = trusts_seal;
  for (const auto& [sequencer, member] : members) {
    const Entry entry(*sequencer);
    bool wanted = member->take_wish_to_sync();
    for (const Enrolled& experts : experts_of(*member)) {
      wanted |= experts.second->take_wish_to_sync();
    }
    if (wanted) {
      member->open_for_sync(/*in_backward=*/false);
    }
    ahead = ahead && sequencer->sealed_ && !wanted;
  }
  AcrossGroups groups(dense);
  if (ahead) {
    // A finish that keeps the seal sends nothing, and so leaves one message for the step.
    groups.keep_if([seals](Sequencer& sequencer) {
      if (!seals) {
        sequencer.go_ahead();
      }
      return false;
    });
    groups.close_syncs();
  }
  bool aborted = false, joined = false;
  while (!groups.empty() && !aborted) {
    std::vector<Enrolled> wanted_again;
    groups.start_sync(SyncReason::kFinish);
    for (const Sync::Outcome& outcome : groups.close_syncs()) {
      aborted = aborted || !outcome.aborted_by.empty();
      joined = joined || outcome.peers_joined;
      // Whoever was accumulating may have dropped its gradients since, and then wants no last sync.
      for (const auto& member : outcome.took_part) {
        const auto sequencer = member->sequencer.lock();
        const bool incomplete = !outcome.last ||
            (member->staging && member->live() && member->has_unsynced_gradients());
        if (incomplete && outcome.peers_in_backward && !member->experts &&
            contains(dense, sequencer)) {
          wanted_again.emplace_back(sequencer, member);
        }
      }
    }
    for (const auto& [sequencer, member] : aborted ? std::vector<Enrolled>() : wanted_again) {
      const Entry entry(*sequencer);
      if (member->live()) {
        member->open_for_sync(/*in_backward=*/false);
      }
    }
  }
  for (const auto& sequencer : dense) {
    const Entry entry(*sequencer);
    sequencer->sealed_ = seals && !aborted && !joined;
  }
  for (size_t i = 0; i < all.size() && !aborted; ++i) {
    const auto& [sequencer, member] = all[i];
    const Entry entry(*sequencer);
    if (member->live() && member->clock.passes == passes[i]) {
      member->catch_up_with_grad();
    }
  }
  return joined;
}

void Sequencer::abort(Member& member) {
  const Entry entry(*this);
  check_usable(member);
  TORCH_CHECK(
      depth_ == 1 && !inside_backward(), "gradbuf: abort_step() is not possible inside backward.");
  for (const auto& other : roster_.members) {
    if ((other.get() == &member || other->pass) && other->live()) {
      other->open_to_abort();
    }
  }
  AcrossGroups groups({self()});
  groups.start_sync(SyncReason::kAbort);
  groups.close_last_syncs();
}

void Sequencer::abort_failed_sync() {
  AcrossGroups groups({self()});
  groups.keep_if(
      [this](auto&) { return phase_ == Phase::kSyncing && depth_ == 1 && !inside_backward(); });
  groups.start_sync(SyncReason::kAbort);
  groups.close_last_syncs();
}

} // namespace gradbuf
