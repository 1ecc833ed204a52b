#include "round.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <map>

namespace gradbuf {
namespace {

void check_not_deleted(bool wanted, int32_t life) {
  TORCH_CHECK(
      !wanted || static_cast<Reducer::Life>(life) != Reducer::Life::kReleased,
      "gradbuf: a wrapper was deleted on one rank while another still trains it. Keep it on all.");
}

// "0 on ranks 0, 2; 1 on rank 1", or nothing if the values are equal.
std::string spread(const int32_t* values, const std::vector<int>& ranks) {
  const auto differs = [&](int rank) { return values[rank] != values[ranks.front()]; };
  if (std::none_of(ranks.begin(), ranks.end(), differs)) {
    return "";
  }
  std::map<int32_t, std::vector<int>> ranks_by_value;
  for (const int rank : ranks) {
    ranks_by_value[values[rank]].push_back(rank);
  }
  std::vector<std::string> parts;
  for (const auto& [value, holders] : ranks_by_value) {
    parts.push_back(
        c10::str(value, holders.size() > 1 ? " on ranks " : " on rank ", c10::Join(", ", holders)));
  }
  return c10::Join("; ", parts);
}

std::vector<Agreement::Shape> shapes_in(const Roster& roster) {
  std::vector<Agreement::Shape> shapes;
  for (const auto& reducer : roster.reducers) {
    shapes.push_back(reducer->shape());
  }
  return shapes;
}

} // namespace

Round::Round(
    Kind kind,
    Roster& roster,
    Link& link,
    at::Device device,
    Timetable::History* history,
    std::function<void()> at_custom_function)
    : kind_(kind),
      roster_(roster),
      link_(link),
      device_(device),
      collectives_at_start_(link.collectives()) {
  link_.next_round();
  std::vector<Opening::Wrapper> wrappers;
  std::vector<Reducer*> wanted;
  for (const auto& reducer : roster_.reducers) {
    const bool joining = reducer->joining != Reducer::Joining::kNo;
    if (joining && kind_ != Kind::kJoined && reducer->life() == Reducer::Life::kLive) {
      reducer->host().notify_join();
    }
    const bool syncs = reducer->pass() == Reducer::Pass::kSync;
    wrappers.push_back({syncs, static_cast<int32_t>(reducer->life()), reducer->step_terms});
    if (syncs) {
      wanted.push_back(reducer.get());
    }
  }
  if (history) {
    auto timetable = std::make_unique<Timetable>(roster_, *history);
    if (kind_ == Kind::kBackward) {
      timetable->follow_running_graph(std::move(at_custom_function));
    }
    pace_ = std::move(timetable);
  } else {
    pace_ = std::make_unique<AsTheyFill>(plan_);
  }
  opening_.emplace(kind_, wrappers, pace_->proposal());
  opening_in_flight_ = link_.maximum(opening_->message());
  // The other ranks can then add nothing.
  if (wanted.size() == wrappers.size()) {
    schedule(wanted, kind_ == Kind::kBackward);
  }
}

void Round::read_opening(bool in_backward) {
  opening_->receive(link_.wait(*opening_in_flight_));
  std::vector<Reducer*> unscheduled;
  for (size_t i = 0; i < roster_.reducers.size(); ++i) {
    const Opening::Wrapper wrapper = opening_->wrapper(i);
    check_not_deleted(wrapper.wanted, wrapper.life);
    roster_.reducers[i]->step_terms_differ = wrapper.terms_differ();
    if (wrapper.wanted && !is_scheduled(*roster_.reducers[i])) {
      unscheduled.push_back(roster_.reducers[i].get());
    }
  }
  schedule(unscheduled, in_backward);
  pace_->agree(opening_->proposal());
  opening_in_flight_.reset();
}

bool Round::is_scheduled(const Reducer& reducer) const {
  return std::find(scheduled_.begin(), scheduled_.end(), &reducer) != scheduled_.end();
}

void Round::schedule(const std::vector<Reducer*>& reducers, bool in_backward) {
  for (Reducer* reducer : reducers) {
    reducer->join_round(in_backward);
  }
  scheduled_.insert(scheduled_.end(), reducers.begin(), reducers.end());
  for (const BucketRef& ref : roster_.order) {
    if (std::find(reducers.begin(), reducers.end(), ref.reducer) != reducers.end()) {
      ref.bucket().position = plan_.size();
      plan_.push_back(ref);
    }
  }
}

// A transfer may hold a bucket's worth of memory until it is waited for, so not all may be left to
// the end.
void Round::collect(bool waiting) {
  for (; collected_ < next_; ++collected_) {
    Transfer& transfer = plan_[collected_].bucket().transfer;
    if (transfer.versions) {
      // An error is left for close(), which marks the group as broken.
      if (!waiting && !link_.succeeded(transfer)) {
        return;
      }
      link_.wait(transfer);
      transfer = Transfer();
    }
  }
}

void Round::send_next(Bucket::State when) {
  collect(/*waiting=*/false);
  plan_[next_].reducer->send(plan_[next_].index, when, link_);
  ++next_;
}

void Round::advance(Stop stop, Bucket* touched) {
  if (opening_in_flight_ && scheduled_.empty() && link_.succeeded(*opening_in_flight_)) {
    read_opening(/*in_backward=*/true);
  }
  pace_->passed(stop, touched);
  const bool urgent = pace_->cannot_put_off();
  if (opening_in_flight_ && urgent) {
    read_opening(/*in_backward=*/true);
  }
  collect(/*waiting=*/false);
  // Ranks fill buckets in different orders, but collectives are matched by position.
  while (next_ < plan_.size() && pace_->may_leave(plan_[next_].bucket()) &&
         (urgent || !link_.busy())) {
    send_next(Bucket::State::kLeftEarly);
  }
}

void Round::start_closing() {
  exposed_ = std::make_shared<Stopwatch>(device_);
  if (kind_ == Kind::kBackward) {
    pace_->backward_ended();
  }
  send_what_is_ready();
}

bool Round::send_what_is_ready() {
  // By Note [One launch order], what is sent when must not depend on what has arrived. Otherwise
  // waiting here could be for a rank that first closes the round of another group.
  const bool in_order = link_.needs_one_order();
  if (opening_in_flight_ && (in_order || link_.done(*opening_in_flight_))) {
    read_opening(/*in_backward=*/false);
  }
  while (next_ < plan_.size() && (in_order || !link_.busy())) {
    send_next(Bucket::State::kLeftAtEnd);
  }
  // Two relays at once could overtake each other.
  if (!(opening_in_flight_ && link_.relays()) && !scheduled_.empty() && !closing_) {
    agreement_.emplace(link_.world(), shapes_in(roster_));
    agreement_->set_kind(link_.rank(), kind_);
    for (size_t i = 0; i < roster_.reducers.size(); ++i) {
      roster_.reducers[i]->describe(agreement_->section(i), link_.rank(), kind_);
    }
    closing_ = link_.maximum(agreement_->message());
  }
  return opening_in_flight_ || next_ < plan_.size() || link_.busy();
}

std::string Round::disagreement(Reducer& reducer, const Section& section) const {
  if (section.retired) {
    return "";
  }
  const std::vector<int> active = agreement_->active_ranks();
  const std::string dropped = " All ranks have dropped this step's gradients.";
  if (section.left_out) {
    return "gradbuf: a rank has joined while the others train a wrapper that is not in its Join. "
           "List every wrapper of the process group in one Join." +
        dropped;
  }
  if (const std::string zeroings = spread(section.zeroings, active); !zeroings.empty()) {
    return "gradbuf: the ranks are in different steps. Calls of zero_grad_buffer(): " + zeroings +
        ". A rank that is ahead zeroed its gradients without a sync that the others made, and its "
        "weights may differ." +
        dropped;
  }
  if (const std::string updates = spread(section.updates, active); !updates.empty()) {
    return "gradbuf: the ranks are in different steps, and their weights differ. Optimizer steps "
           "taken: " +
        updates +
        ". A rank skipped one, made one under no_sync(), or ran a backward that the others did "
        "not. "
        "For gradients on one rank alone, use torch.autograd.grad()." +
        dropped;
  }
  if (!spread(section.checksum, active).empty()) {
    return "gradbuf: a module buffer's shape or dtype, or a parameter's memory format, has changed "
           "on some ranks only: " +
        reducer.host().first_difference() + ". Name a buffer that may differ in ignored_params." +
        dropped;
  }
  return "";
}

// Buckets that had a gradient trade places among themselves, and the others stay where they are.
void Round::learn_order() {
  std::map<const Reducer*, const int32_t*> filled;
  for (size_t i = 0; i < roster_.reducers.size(); ++i) {
    filled[roster_.reducers[i].get()] = agreement_->section(i).filled;
  }
  const auto time = [&](const BucketRef& ref) { return filled[ref.reducer][ref.index]; };
  std::vector<BucketRef*> places;
  std::vector<BucketRef> moving;
  for (BucketRef& ref : roster_.order) {
    // Comm hooks expect buckets by index, with is_last() at the end.
    if (time(ref) > 0 && !ref.reducer->has_comm_hook) {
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

void Round::schedule_new_buckets(Reducer& reducer, const Section& section) {
  const size_t known = reducer.buckets().size();
  reducer.place_newly_trainable(section);
  for (size_t i = known; i < reducer.buckets().size(); ++i) {
    reducer.buckets()[i].position = plan_.size();
    plan_.push_back({&reducer, i});
    roster_.order.push_back({&reducer, i});
  }
}

void Round::end_passes() {
  for (const auto& reducer : roster_.reducers) {
    if (reducer->pass() == Reducer::Pass::kSync) {
      reducer->zero();
      reducer->restart_counts();
    } else if (reducer->pass() == Reducer::Pass::kLocal) {
      reducer->close_locally();
    }
  }
}

void Round::drop_retired(const std::function<bool(size_t)>& retired) {
  auto& order = roster_.order;
  for (size_t i = roster_.reducers.size(); i-- > 0;) {
    if (retired(i)) {
      Reducer* const reducer = roster_.reducers[i].get();
      const auto its = [reducer](const BucketRef& ref) { return ref.reducer == reducer; };
      order.erase(std::remove_if(order.begin(), order.end(), its), order.end());
      reducer->release();
      roster_.reducers.erase(roster_.reducers.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }
}

Round::Outcome Round::close(const Link::Meanwhile& serve_others) {
  RECORD_USER_SCOPE("gradbuf::finish sync");
  const auto serve_all = [&] {
    const bool more = send_what_is_ready();
    return serve_others() || more;
  };
  if (opening_in_flight_) {
    // A copy, since serve_all() may read the message and drop the original.
    link_.wait(Transfer(*opening_in_flight_), serve_all);
  }
  if (opening_in_flight_) {
    read_opening(/*in_backward=*/false);
  }
  serve_all();
  if (!closing_) {
    drop_retired([this](size_t i) { return opening_->wrapper(i).life != 0; });
    return {/*peers_in_backward=*/false, opening_->any_joined()};
  }
  agreement_->receive(link_.wait(*closing_, serve_all));
  Outcome outcome = settle();
  end_passes();
  drop_retired([this](size_t i) { return agreement_->section(i).retired != 0; });
  return outcome;
}

Round::Outcome Round::settle() {
  const auto joined = static_cast<int>(agreement_->ranks(Kind::kJoined).size());
  Outcome outcome{
      !agreement_->ranks(Kind::kBackward).empty(), joined > 0, agreement_->ranks(Kind::kAbort)};

  std::vector<std::pair<Reducer*, Section>> wanted;
  std::vector<Reducer*> unscheduled;
  for (size_t i = 0; i < roster_.reducers.size(); ++i) {
    Reducer* const reducer = roster_.reducers[i].get();
    const Section section = agreement_->section(i);
    check_not_deleted(section.wanted, section.retired);
    if (section.wanted) {
      wanted.emplace_back(reducer, section);
      outcome.took_part.push_back(roster_.reducers[i]);
      if (!is_scheduled(*reducer)) {
        unscheduled.push_back(reducer);
      }
      if (outcome.fault.empty()) {
        outcome.fault = disagreement(*reducer, section);
      }
    }
  }
  const bool keep = !outcome.dropped();

  schedule(unscheduled, /*in_backward=*/false);
  if (keep) {
    learn_order();
    for (const auto& [reducer, section] : wanted) {
      if (!section.retired) {
        schedule_new_buckets(*reducer, section);
      }
    }
  }
  while (next_ < plan_.size()) {
    send_next(Bucket::State::kLeftAtEnd);
  }
  collect(/*waiting=*/true);
  for (const auto& [reducer, section] : wanted) {
    if (keep) {
      reducer->send_late(section, link_);
    }
    reducer->receive(link_);
  }
  exposed_->stop();

  if (keep) {
    SyncRecord record;
    record.collectives = link_.collectives() - collectives_at_start_;
    record.exposed = exposed_;
    for (const auto& [reducer, section] : wanted) {
      if (joined > 0) {
        reducer->make_up_for_joined(joined);
      }
      if (reducer->has_buffers && !section.retired) {
        reducer->host().broadcast_buffers(agreement_->active_ranks().at(0));
      }
      reducer->close_synced(section, record);
    }
  }
  return outcome;
}

} // namespace gradbuf
