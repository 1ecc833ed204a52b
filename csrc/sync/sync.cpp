#include "sync/sync.h"

#include <ATen/record_function.h>

#include <map>

#include "containers.h"
#include "torch_internals/streams.h"

namespace gradbuf {
namespace {

void check_not_deleted(bool wanted, int32_t life) {
  TORCH_CHECK(
      !wanted || static_cast<Reducer::Life>(life) != Reducer::Life::kClosed,
      "gradbuf: a wrapper was deleted on one rank while another still trains it. Keep it on all.");
}

} // namespace

Sync::Sync(
    SyncReason reason,
    Roster& roster,
    Communicator& comm,
    at::Device device,
    bool sealed,
    Patience& patience,
    Timetable::History* history,
    std::function<void()> at_custom_function)
    : reason(reason),
      roster_(roster),
      comm_(comm),
      device_(device),
      patience_(patience),
      collectives_at_start_(comm.collectives()),
      any_in_backward_(reason == SyncReason::kBackward) {
  comm_.next_sync();
  patience_.start_sync();
  std::vector<Opening::Wrapper> wrappers;
  std::vector<Member*> wanted;
  for (const auto& member : roster_.members) {
    const bool joining = member->options.joining != Joining::kNo;
    if (joining && reason != SyncReason::kJoined && member->live()) {
      member->buffer.engine.notify_join();
    }
    const bool syncs = member->syncing();
    wrappers.push_back(
        {syncs, static_cast<int32_t>(member->life.load()), member->options.step_checksum});
    if (syncs) {
      wanted.push_back(member.get());
    }
  }
  if (history) {
    auto timetable = std::make_unique<Timetable>(roster_, *history);
    if (reason == SyncReason::kBackward) {
      timetable->follow_running_graph(std::move(at_custom_function));
    }
    policy_ = std::move(timetable);
  } else {
    policy_ = std::make_unique<LaunchWhenReady>(plan_);
  }
  opening_.emplace(reason, wrappers, policy_->proposal());
  opening_in_flight_ = comm_.maximum(opening_->message());
  // The other ranks can then add nothing.
  if (wanted.size() == wrappers.size() && !sealed &&
      (any_in_backward_ ||
       !any_of(wanted, [](const Member* one) { return one->staging.has_value(); }))) {
    schedule(wanted, reason == SyncReason::kBackward);
  }
}

void Sync::read_opening(bool in_backward) {
  opening_->receive(comm_.wait(*opening_in_flight_));
  opening_->check_none_was_left_behind();
  any_in_backward_ = opening_->any_in_backward();
  std::vector<Member*> unscheduled;
  for (size_t i = 0; i < roster_.members.size(); ++i) {
    const Opening::Wrapper wrapper = opening_->wrapper(i);
    check_not_deleted(wrapper.wanted, wrapper.life);
    roster_.members[i]->options.step_checksums_differ = wrapper.checksums_differ();
    roster_.members[i]->options.others_went_ahead = opening_->any_went_ahead();
    if (wrapper.wanted && !contains(scheduled, roster_.members[i].get())) {
      unscheduled.push_back(roster_.members[i].get());
    }
  }
  schedule(unscheduled, in_backward);
  policy_->agree(opening_->proposal());
  opening_in_flight_.reset();
}

void Sync::schedule(const std::vector<Member*>& members, bool in_backward) {
  for (Member* member : members) {
    member->open_for_sync(in_backward);
  }
  scheduled.insert(scheduled.end(), members.begin(), members.end());
  for (const BucketRef& ref : roster_.order) {
    if (contains(members, ref.member) && (any_in_backward_ || !ref.member->staging)) {
      ref.bucket().position = plan_.size();
      plan_.push_back(ref);
    }
  }
}

// A reduction may hold a bucket's worth of memory until it is waited for, so not all may be left to
// the end.
void Sync::free_scratch(bool may_wait) {
  for (; freed_ < next_; ++freed_) {
    const auto& reduction = plan_[freed_].bucket().reduction;
    if (reduction && !reduction->free_scratch(may_wait)) {
      return;
    }
  }
}

void Sync::launch_next(Bucket::State when) {
  free_scratch(/*may_wait=*/false);
  plan_[next_].member->launch(plan_[next_].index, when, comm_);
  ++next_;
}

void Sync::advance(GraphPoint point, Bucket* touched) {
  if (opening_in_flight_ && scheduled.empty() && comm_.succeeded(*opening_in_flight_)) {
    read_opening(/*in_backward=*/true);
  }
  policy_->passed(point, touched);
  launch_early();
  keep_within_pool();
}

void Sync::launch_early() {
  const bool urgent = policy_->cannot_put_off();
  if (opening_in_flight_ && urgent) {
    read_opening(/*in_backward=*/true);
  }
  free_scratch(/*may_wait=*/false);
  // Ranks fill buckets in different orders, but collectives are matched by position.
  while (next_ < plan_.size() && policy_->may_launch(plan_[next_].bucket()) &&
         (urgent || !comm_.busy())) {
    launch_next(Bucket::State::kLaunchedEarly);
  }
}

void Sync::keep_within_pool() {
  while (pool_is_full(roster_) && comm_.shows_progress()) {
    const bool all_began = !opening_in_flight_ || comm_.done(*opening_in_flight_);
    if (opening_in_flight_ && scheduled.empty() && all_began) {
      read_opening(/*in_backward=*/true);
    }
    if (drained_ < freed_ && plan_[drained_].bucket().reduction->has_left_device()) {
      plan_[drained_++].bucket().pooled = 0;
    } else if (
        drained_ < next_ ||
        (scheduled.empty() && opening_in_flight_ && opening_in_flight_->pollable)) {
      if (!patience_.pause(drained_, all_began || !opening_in_flight_->pollable, comm_)) {
        return;
      }
    } else if (
        next_ < plan_.size() && !comm_.needs_one_order() && !comm_.busy() &&
        worth_forcing(plan_[next_], roster_, made_late_)) {
      launch_next(Bucket::State::kLaunchedEarly);
    } else {
      return;
    }
    launch_early();
  }
}

void Sync::start_closing() {
  exposed_ = std::make_shared<Stopwatch>(device_);
  if (reason == SyncReason::kBackward) {
    policy_->backward_ended();
    const auto asks = [](const auto& member) { return member->pass && member->pass->asked; };
    reason = any_of(roster_.members, asks) ? reason : SyncReason::kAccumulating;
  }
  launch_what_is_ready();
}

bool Sync::launch_what_is_ready() {
  // By Note [One launch order], what is launched when must not depend on what has arrived.
  // Otherwise waiting here could be for a rank that first closes the sync of another group.
  const bool in_order = comm_.needs_one_order();
  if (opening_in_flight_ && (in_order || comm_.done(*opening_in_flight_))) {
    read_opening(/*in_backward=*/false);
  }
  while (next_ < plan_.size() && (in_order || !comm_.busy())) {
    launch_next(Bucket::State::kLaunchedAtEnd);
  }
  // Two hierarchical maxima at once could overtake each other.
  if (!(opening_in_flight_ && comm_.hierarchical()) && !scheduled.empty() && !closing_) {
    std::vector<Agreement::Shape> shapes;
    for (const auto& member : roster_.members) {
      shapes.push_back({member->buffer.buckets.size(), member->buffer.params.size()});
    }
    agreement_.emplace(reason, std::move(shapes));
    for (size_t i = 0; i < roster_.members.size(); ++i) {
      standings_.push_back(roster_.members[i]->describe(agreement_->section(i), reason));
    }
    closing_ = comm_.maximum(agreement_->message());
    // There is no seeing when this one arrives, and so whether a roll call is due.
    if (!closing_->works.empty() && !closing_->pollable) {
      start_roll_call();
    }
  }
  // Not only in close(): a rank may wait for it before it comes to the sync of another group.
  if (closing_ && !agreed_ && comm_.succeeded(*closing_)) {
    read_agreement();
  }
  return opening_in_flight_ || next_ < plan_.size() || comm_.busy();
}

void Sync::read_agreement() {
  agreement_->receive(comm_.wait(*closing_));
  agreed_ = true;
  if (!roll_call_ && agreement_->needs_roll_call()) {
    start_roll_call();
  }
}

void Sync::start_roll_call() {
  roll_call_.emplace(comm_.rank(), comm_.world(), reason, standings_);
  roll_call_in_flight_ = comm_.maximum(roll_call_->message());
}

// Buckets that had a gradient trade places among themselves, and the others stay where they are.
void Sync::learn_order() {
  std::map<const Member*, const int32_t*> filled;
  for (size_t i = 0; i < roster_.members.size(); ++i) {
    filled[roster_.members[i].get()] = agreement_->section(i).filled;
  }
  const auto time = [&](const BucketRef& ref) { return filled[ref.member][ref.index]; };
  std::vector<BucketRef*> places;
  std::vector<BucketRef> moving;
  for (BucketRef& ref : roster_.order) {
    // Comm hooks expect buckets by index, with is_last() at the end.
    if (time(ref) > 0 && !ref.member->options.has_comm_hook) {
      places.push_back(&ref);
      moving.push_back(ref);
    }
  }
  std::stable_sort(moving.begin(), moving.end(), [&](const BucketRef& a, const BucketRef& b) {
    return time(a) < time(b);
  });
  for (size_t i = 0; i < places.size(); ++i) {
    *places[i] = moving[i];
  }
}

void Sync::schedule_new_buckets(Member& member, const Section& section) {
  const size_t known = member.buffer.buckets.size();
  member.allocate_unfrozen(section.use);
  for (size_t i = known; i < member.buffer.buckets.size(); ++i) {
    member.buffer.buckets[i].position = plan_.size();
    plan_.push_back({&member, i});
    roster_.order.push_back({&member, i});
  }
}

void Sync::end_passes() {
  for (const auto& member : roster_.members) {
    if (member->syncing()) {
      member->drop_step();
    } else if (member->in_pass(Pass::Kind::kLocal)) {
      member->close_locally();
    }
  }
}

void Sync::drop_retired(const std::function<bool(size_t)>& retired) {
  for (size_t i = roster_.members.size(); i-- > 0;) {
    if (retired(i)) {
      Member* const member = roster_.members[i].get();
      erase_where(roster_.order, [member](const BucketRef& ref) { return ref.member == member; });
      member->close();
      roster_.members.erase(roster_.members.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }
}

Sync::Outcome Sync::close(const Communicator::Meanwhile& serve_others) {
  RECORD_USER_SCOPE("gradbuf::finish sync");
  for (const auto& member : roster_.members) {
    ++member->clock.barriers;
  }
  const auto serve_all = [&] {
    const bool more = launch_what_is_ready();
    return serve_others() || more;
  };
  if (opening_in_flight_) {
    // A copy, since serve_all() may read the message and drop the original.
    comm_.wait(Handle(*opening_in_flight_), serve_all);
  }
  if (opening_in_flight_) {
    read_opening(/*in_backward=*/false);
  }
  serve_all();
  if (!closing_) {
    // Ranks that went ahead do not read it in time, and all must keep one roster.
    drop_retired(
        [this](size_t i) { return opening_->wrapper(i).life && !opening_->any_went_ahead(); });
    return {/*peers_in_backward=*/false, opening_->any_joined()};
  }
  comm_.wait(*closing_, serve_all);
  if (!agreed_) {
    read_agreement();
  }
  if (roll_call_) {
    roll_call_->receive(comm_.wait(*roll_call_in_flight_, serve_all));
  }
  Outcome outcome = finalize();
  end_passes();
  drop_retired([this](size_t i) { return agreement_->section(i).life != 0; });
  return outcome;
}

Sync::Outcome Sync::finalize() {
  const auto ranks = [this](SyncReason why) {
    return roll_call_ ? roll_call_->ranks({why}) : std::vector<int>();
  };
  const auto joined = static_cast<int>(ranks(SyncReason::kJoined).size());
  const bool last = !agreement_->any(SyncReason::kAccumulating);
  Outcome outcome{
      !last || agreement_->any(SyncReason::kBackward) || agreement_->any(SyncReason::kWaiting),
      joined > 0, last};
  if (last) {
    outcome.aborted_by = ranks(SyncReason::kAbort);
  } else if (reason == SyncReason::kBackward || reason == SyncReason::kWaiting) {
    outcome.goes_on = SyncReason::kWaiting;
  } else if (reason == SyncReason::kAbort) {
    outcome.goes_on = reason;
  }

  std::vector<std::pair<Member*, Section>> wanted;
  std::vector<Member*> unscheduled;
  for (size_t i = 0; i < roster_.members.size(); ++i) {
    Member* const member = roster_.members[i].get();
    const Section section = agreement_->section(i);
    check_not_deleted(section.wanted, section.life);
    if (section.wanted) {
      wanted.emplace_back(member, section);
      outcome.took_part.push_back(roster_.members[i]);
      if (!contains(scheduled, member)) {
        unscheduled.push_back(member);
      }
      if (roll_call_ && last && outcome.fault.empty()) {
        outcome.fault = member->disagreement(section, roll_call_->standings(i));
      }
    }
  }
  const bool keep = !outcome.dropped();

  schedule(unscheduled, /*in_backward=*/false);
  if (keep) {
    learn_order();
    for (const auto& [member, section] : wanted) {
      if (section.life == 0) {
        schedule_new_buckets(*member, section);
      }
    }
  }
  while (next_ < plan_.size()) {
    launch_next(Bucket::State::kLaunchedAtEnd);
  }
  receive(wanted, keep, joined, last);
  return outcome;
}

void Sync::receive(
    const std::vector<std::pair<Member*, Section>>& wanted, bool keep, int joined, bool last) {
  const bool now = !keep || reason != SyncReason::kBackward ||
      any_of(wanted, [](const auto& entry) { return !entry.first->options.finishes_later; });
  // By Note [One stream order], the next call into a reducer waits for this stream.
  const c10::OptionalStreamGuard guard(now ? std::nullopt : comm_.side_stream(device_));
  free_scratch(/*may_wait=*/true);
  for (const auto& [member, section] : wanted) {
    member->receive(comm_, keep ? section.use : nullptr);
  }
  exposed_->stop();

  if (keep) {
    SyncRecord record;
    record.collectives = comm_.collectives() - collectives_at_start_;
    record.exposed = exposed_;
    for (const auto& [member, section] : wanted) {
      if (member->options.has_buffers && section.life == 0 && last) {
        member->buffer.engine.broadcast_buffers(roll_call_ ? roll_call_->active_ranks().at(0) : 0);
      }
      member->close_synced(section.use, joined, last && !section.unasked);
      member->keep_record(section.use, record);
    }
  }
}

} // namespace gradbuf
