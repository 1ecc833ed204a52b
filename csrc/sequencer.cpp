#include "sequencer.h"

#include <algorithm>
#include <atomic>

namespace gradbuf {
namespace {

std::atomic<int64_t> sequencers_made{0};

} // namespace

Sequencer::Sequencer(Link link, at::Device device)
    : number_(sequencers_made++), device_(device), link_(std::move(link)) {}

void Sequencer::add(const std::shared_ptr<Reducer>& reducer) {
  const Entry entry(*this);
  require_idle(*reducer, "Wrapping a model");
  if (!roster_.reducers.empty()) {
    // An empty round, so that deleted wrappers leave the roster and cost no opening message.
    run_round(Kind::kFinish);
  }
  // It knows buckets by their addresses, which the new ones may have again.
  history_.clear();
  reducer->attach({weak_from_this(), reducer}, link_.world());
  roster_.reducers.push_back(reducer);
  // A model that is wrapped later tends to run later in forward, and so earlier in backward.
  std::vector<BucketRef> order;
  for (size_t i = 0; i < reducer->buckets().size(); ++i) {
    order.push_back({reducer.get(), i});
  }
  roster_.order.insert(roster_.order.begin(), order.begin(), order.end());
}

void Sequencer::pair(Reducer& experts, Reducer& dense) {
  const Entry entry(*this);
  experts.experts = true;
  experts.companion = dense.route();
  dense.companion = experts.route();
  // Note [Experts follow] needs this group to close after the dense one.
  number_ = sequencers_made++;
}

void Sequencer::retire(Reducer& reducer) {
  reducer.retire();
  // The collector may run this on a thread that the lock's holder is waiting for, such as a comm
  // hook's. Whenever the reducer is not released here, become_idle() does it.
  const std::unique_lock<std::recursive_mutex> lock(mutex_, std::try_to_lock);
  if (!lock) {
    return;
  }
  const Entry entry(*this);
  const bool needed = phase_ == Phase::kRound && link_.world() > 1;
  if (depth_ > 1 || needed || (phase_ != Phase::kBroken && watch_.running())) {
    return;
  }
  if (phase_ != Phase::kBroken) {
    recover();
  }
  reducer.release();
}

bool Sequencer::disconnect() {
  const Entry entry(*this);
  const bool matched = phase_ == Phase::kIdle || phase_ == Phase::kLocal;
  if (phase_ == Phase::kRound) {
    phase_ = Phase::kBroken;
    broken_by_ = "it was destroyed or aborted in the middle of a sync";
  }
  link_.close();
  return matched;
}

void Sequencer::shut_down() {
  const Entry entry(*this);
  disconnect();
  phase_ = Phase::kBroken;
  broken_by_ = "it was shut down";
  round_.reset();
  for (const auto& reducer : roster_.reducers) {
    reducer->release();
  }
}

// Another thread may abort the group between any two entries.
void Sequencer::check_not_broken() const {
  TORCH_CHECK(
      phase_ != Phase::kBroken,
      "gradbuf: this process group can no longer sync gradients, because ", broken_by_);
}

void Sequencer::check_usable(const Reducer& reducer) const {
  check_not_broken();
  TORCH_CHECK(
      live(reducer),
      "gradbuf: this wrapper is no longer active: it was deleted on this or another rank, or its "
      "model was wrapped again. Keep a reference to the wrapper for as long as you train.");
}

void Sequencer::require_idle(const Reducer& reducer, const char* call) {
  check_usable(reducer);
  TORCH_CHECK(
      depth_ == 1 && !(inside_backward() && watch_.running()), "gradbuf: ", call,
      " is not possible inside backward.");
  reducer.refuse_capture();
  recover();
}

// Cleans up after a backward that raised.
void Sequencer::recover() {
  if (phase_ == Phase::kRound) {
    TORCH_CHECK(
        link_.world() == 1,
        "gradbuf: the last backward raised, and the other ranks are waiting for its gradients. "
        "Call abort_step() on this rank before you go on.");
    for (const auto& reducer : roster_.reducers) {
      reducer->receive(link_);
    }
  }
  if (phase_ != Phase::kIdle) {
    for (const auto& reducer : roster_.reducers) {
      reducer->abandon_pass();
    }
  }
  become_idle();
}

void Sequencer::become_idle() {
  phase_ = Phase::kIdle;
  round_.reset();
  watch_.reset();
  clock_ = 0;
  for (const auto& reducer : roster_.reducers) {
    if (reducer->life() == Reducer::Life::kRetired) {
      reducer->release();
    }
  }
}

bool Sequencer::prepare_forward(Reducer& reducer) {
  const Entry entry(*this);
  check_usable(reducer);
  if (watch_.died() && !inside_backward()) {
    recover();
  }
  if (reducer.pass() == Reducer::Pass::kNone) {
    reducer.prepare_forward();
  }
  return reducer.trainable();
}

void Sequencer::mark_outputs(Reducer& reducer, const std::vector<at::Tensor>& outputs) {
  // No Entry: under its no_grad, a view that was changed in place would refuse to give its grad_fn.
  const std::lock_guard<std::recursive_mutex> lock(mutex_);
  for (const at::Tensor& output : outputs) {
    reducer.mark_output(output, reducer.require_sync);
  }
}

void Sequencer::zero(Reducer& reducer) {
  const Entry entry(*this);
  require_idle(reducer, "zero_grad_buffer()");
  reducer.zero();
}

void Sequencer::check_idle(const Reducer& reducer, const std::string& call) {
  const Entry entry(*this);
  require_idle(reducer, call.c_str());
}

void Sequencer::drop_memory(Reducer& reducer) {
  const Entry entry(*this);
  require_idle(reducer, "release_grad_buffer()");
  reducer.drop_memory();
}

void Sequencer::catch_up_with_grad(Reducer& reducer) {
  const Entry entry(*this);
  require_idle(reducer, "optimizer.step()");
  reducer.catch_up_with_grad();
}

void Sequencer::resume_local_sums(Reducer& reducer) {
  const Entry entry(*this);
  require_idle(reducer, "Adding to a sharded .grad");
  reducer.resume_local_sums();
}

void Sequencer::rehearse(Reducer& reducer) {
  const Entry entry(*this);
  reducer.rehearse(link_);
}

// These take tensors that Python has never seen, so that a Gloo thread can drop them without the
// GIL.
Transfer Sequencer::sum(const at::Tensor& tensor) {
  const Entry entry(*this);
  return link_.sum(tensor.variable_data());
}

Transfer Sequencer::gather_shards(const at::Tensor& flat) {
  const Entry entry(*this);
  return link_.gather_shards(flat.variable_data());
}

void Sequencer::wait(const Transfer& transfer) {
  const Entry entry(*this);
  TORCH_CHECK(
      phase_ != Phase::kBroken, "gradbuf: the weights were not all gathered, because ", broken_by_);
  or_break([&] { link_.wait(transfer); });
}

// Without a backward. It takes over the round that a failed one left open.
void Sequencer::take_up_round(Kind kind) {
  if (phase_ == Phase::kRound) {
    round_->change_kind(kind);
  } else {
    begin_round(kind);
  }
}

void Sequencer::run_round(Kind kind) {
  take_up_round(kind);
  start_closing();
  announce(close([] { return false; }));
}

void Sequencer::serve_as_joined() {
  const Entry entry(*this);
  for (const auto& reducer : roster_.reducers) {
    if (live(*reducer) && reducer->joining != Reducer::Joining::kNo) {
      require_idle(*reducer, "join()");
      // Unsynced gradients too: this rank's loop might have zeroed them before its next sync.
      reducer->zero();
    }
  }
  run_round(Kind::kJoined);
}

void Sequencer::leave_join(Reducer& reducer, bool served) {
  const Entry entry(*this);
  require_idle(reducer, "join()");
  if (served) {
    reducer.zero();
  }
  reducer.restart_counts();
}

SyncRecord Sequencer::record(const Reducer& reducer) {
  const Entry entry(*this);
  return reducer.record();
}

void Sequencer::enter_backward(Reducer& reducer) {
  check_usable(reducer);
  if (watch_.died()) {
    recover();
  }
  watch_.observe(*this);
  if (reducer.pass() != Reducer::Pass::kNone) {
    if (reducer.sync_if_nested_graph_asks()) {
      if (phase_ != Phase::kRound) {
        begin_round(Kind::kBackward);
      }
      enter_companion(reducer);
    }
    return;
  }
  phase_ = std::max(phase_, Phase::kLocal);
  reducer.open_for_backward();
  if (phase_ == Phase::kRound) {
    return enter_companion(reducer);
  }
  bool sync = false;
  for (const auto& other : roster_.reducers) {
    if (live(*other) && other->pass() == Reducer::Pass::kNone && other->in_running_graph()) {
      other->open_for_backward();
    }
    sync = sync || other->pass() == Reducer::Pass::kSync;
  }
  if (sync) {
    begin_round(Kind::kBackward);
  }
  for (const auto& other : roster_.reducers) {
    if (other->pass() != Reducer::Pass::kNone) {
      enter_companion(*other);
    }
  }
}

// So that the buckets of experts that get no token on this rank still leave early.
void Sequencer::enter_companion(const Reducer& reducer) {
  reducer.companion.deliver([](Sequencer& sequencer, Reducer& companion) {
    const Entry entry(sequencer);
    if (live(companion)) {
      sequencer.enter_backward(companion);
    }
  });
}

void Sequencer::reached_output(Reducer& reducer) {
  const Entry entry(*this);
  // Output hooks fire in torch.autograd.grad() too, which must neither write nor communicate.
  if (running_graph_accumulates_all() ||
      (live(reducer) && reducer.accumulates_in_running_graph())) {
    enter_backward(reducer);
    // A direct writer behind this output must come after the zeroing of its slot.
    reducer.reached_output();
    if (round_) {
      round_->advance(Stop::kOutput, nullptr);
    }
  } else {
    reducer.note_differentiated();
  }
}

void Sequencer::reached_new_accumulator(Reducer& reducer) {
  const Entry entry(*this);
  if (live(reducer)) {
    reducer.tap_parameters();
  }
}

void Sequencer::before_accumulate(Reducer& reducer, size_t slot) {
  const Entry entry(*this);
  if (live(reducer)) {
    enter_backward(reducer);
    reducer.before_accumulate(slot);
  }
}

void Sequencer::after_accumulate(Reducer& reducer, size_t slot, bool had_gradient) {
  const Entry entry(*this);
  if (live(reducer) && reducer.pass() != Reducer::Pass::kNone) {
    Bucket* const touched = reducer.after_accumulate(slot, had_gradient, ++clock_);
    if (round_) {
      round_->advance(Stop::kAccumulator, touched);
    }
  }
}

void Sequencer::reached_custom_function() {
  const Entry entry(*this);
  if (phase_ == Phase::kRound) {
    round_->advance(Stop::kCustomFunction, nullptr);
  }
}

void Sequencer::resume() {
  const Entry entry(*this);
  watch_.observe(*this);
}

// This must come before the exception reaches the user, who may then zero `.grad`: see
// await_failed_tasks(). The rest of the cleaning can wait for recover().
void Sequencer::task_died(int task) {
  // Whoever holds the lock is recovering already.
  if (const std::unique_lock<std::recursive_mutex> lock(mutex_, std::try_to_lock); lock) {
    for (const auto& reducer : roster_.reducers) {
      reducer->put_back_grads_hidden_by(task);
    }
  }
}

// Returns whether a round is now closing.
bool Sequencer::start_ending_backward() {
  check_not_broken();
  if (!watch_.task_ended(*this)) {
    // On a CPU, a nested backward ends on the thread of the node that encloses it.
    TORCH_CHECK(
        !device_.is_cpu() || torch::autograd::get_current_node(),
        "gradbuf: two threads ran backward at once through wrappers of one process group. Run "
        "them one after the other, or give each wrapper its own group.");
    return false;
  }
  for (const auto& reducer : roster_.reducers) {
    if (live(*reducer) && reducer->pass() != Reducer::Pass::kNone) {
      reducer->check_direct_writes();
    }
  }
  if (phase_ == Phase::kRound) {
    start_closing();
    return true;
  }
  for (const auto& reducer : roster_.reducers) {
    if (reducer->pass() != Reducer::Pass::kNone) {
      reducer->close_locally();
    }
  }
  become_idle();
  return false;
}

template <typename Step>
void Sequencer::or_break(Step&& step) {
  check_not_broken();
  try {
    step();
  } catch (const std::exception& error) {
    phase_ = Phase::kBroken;
    const auto* const ours = dynamic_cast<const c10::Error*>(&error);
    const std::string cause = ours ? ours->what_without_backtrace() : error.what();
    broken_by_ = "an earlier sync failed: " + cause.substr(0, cause.find('\n'));
    throw;
  }
}

void Sequencer::begin_round(Kind kind) {
  Timetable::History* const history = link_.needs_one_order() ? &history_ : nullptr;
  const auto at_custom_function = [weak = weak_from_this()] {
    if (const auto self = weak.lock()) {
      self->reached_custom_function();
    }
  };
  or_break([&] { round_.emplace(kind, roster_, link_, device_, history, at_custom_function); });
  phase_ = Phase::kRound;
}

void Sequencer::start_closing() {
  or_break([&] { round_->start_closing(); });
}

bool Sequencer::send_what_is_ready() {
  bool more = false;
  or_break([&] { more = round_->send_what_is_ready(); });
  return more;
}

Round::Outcome Sequencer::close(const Link::Meanwhile& serve_others) {
  Round::Outcome outcome;
  or_break([&] { outcome = round_->close(serve_others); });
  become_idle();
  return outcome;
}

void Sequencer::announce(const Round::Outcome& outcome) {
  TORCH_CHECK(outcome.fault.empty(), outcome.fault);
  for (const auto& reducer : outcome.took_part) {
    if (!outcome.aborted_by.empty() && live(*reducer) && !reducer->experts) {
      reducer->host().step_aborted(outcome.aborted_by);
    }
  }
}

} // namespace gradbuf
