#include "sync/sequencer.h"

#include "containers.h"

namespace gradbuf {
namespace {

std::atomic<int64_t> sequencers_made{0};

} // namespace

Sequencer::Sequencer(Communicator comm, at::Device device)
    : number_(sequencers_made++), device_(device), comm_(std::move(comm)) {}

bool Sequencer::prepare_forward(Member& member) {
  const Entry entry(*this);
  check_usable(member);
  if (watch_.died() && !inside_backward()) {
    recover();
  }
  if (!member.pass) {
    member.prepare_forward();
  }
  return member.trainable();
}

void Sequencer::mark_outputs(Member& member, const std::vector<at::Tensor>& outputs) {
  // No Entry: under its no_grad, a view that was changed in place would refuse to give its grad_fn.
  const std::lock_guard<std::recursive_mutex> lock(mutex_);
  for (const at::Tensor& output : outputs) {
    member.mark_output(output);
  }
}

void Member::on(GradEvent event, size_t slot) {
  if (const auto owner = sequencer.lock()) {
    owner->on(event, *this, slot);
  }
}

void Sequencer::on(GradEvent event, Member& member, size_t index) {
  const Entry entry(*this);
  if (event == GradEvent::kOutput) {
    return reached_output(member);
  }
  if (!member.live()) {
    return;
  }
  Param& param = member.buffer.params[index];
  if (event == GradEvent::kUnhookedNode) {
    member.hook_parameters();
  } else if (event == GradEvent::kSharedMemory) {
    param.gradient_is_borrowed = true;
  } else if (event == GradEvent::kBeforeAccumulate) {
    enter_backward(member);
    if (param.slot->sum.allocated()) {
      param.slot->hide_grad();
    }
  } else if (member.pass) {
    if (param.slot->outer) {
      member.buffer.engine.pass_gradient_in(index);
      param.slot->outer->put_back_grad();
      // Other DTensors may have the same local tensor, and no count of references shows them.
      param.gradient_is_borrowed = true;
    }
    accumulate(member, index, nullptr, event == GradEvent::kAfterAccumulate);
  }
}

bool Member::take(size_t slot, const at::Tensor& grad) {
  const auto owner = sequencer.lock();
  return owner && owner->take(*this, slot, grad);
}

bool Sequencer::take(Member& member, size_t index, const at::Tensor& grad) {
  const Entry entry(*this);
  if (!member.live()) {
    return false;
  }
  enter_backward(member);
  const Slot& slot = member.buffer.slot(index);
  if (!member.pass || !slot.sum.allocated() || slot.outer || !slot.takes(grad)) {
    return false;
  }
  accumulate(member, index, &grad, /*had_gradient=*/true);
  return true;
}

void Sequencer::accumulate(
    Member& member, size_t index, const at::Tensor* offered, bool had_gradient) {
  ++gradients_seen_;
  // Gradients tend to arrive in descending order.
  member.buffer.prefetch_ahead(index, -1);
  Bucket* touched = nullptr;
  if (Param& param = member.buffer.params[index]; param.slot->sum.allocated()) {
    param.last_backward = member.clock.backwards;
    touched = member.pass->accumulate(index, offered, had_gradient, gradients_seen_);
  }
  if (sync_) {
    sync_->advance(GraphPoint::kAccumulateGrad, touched);
  }
}

void Sequencer::task_ended(const All& listeners) {
  if (listeners.size() == 1) {
    const Entry entry(*this);
    const auto needs_more = [](const auto& member) {
      return member->staging || !member->paired.expired();
    };
    if (!any_of(roster_.members, needs_more)) {
      if (start_ending_backward()) {
        announce(close([] { return false; }));
      }
      return;
    }
  }
  end_backward_across_groups(listeners);
}

void Sequencer::enter_backward(Member& member) {
  check_usable(member);
  if (watch_.died()) {
    recover();
  }
  watch_.observe(*this);
  if (member.pass) {
    if (member.sync_if_nested_graph_asks()) {
      if (phase_ != Phase::kSyncing) {
        begin_sync(SyncReason::kBackward);
      }
      enter_paired(member);
    }
    return;
  }
  phase_ = std::max(phase_, Phase::kLocal);
  member.open_for_backward();
  if (phase_ == Phase::kSyncing) {
    return enter_paired(member);
  }
  bool sync = false;
  for (const auto& other : roster_.members) {
    if (other->live() && !other->pass && other->in_running_graph()) {
      other->open_for_backward();
    }
    sync = sync || other->syncing();
  }
  if (sync) {
    begin_sync(SyncReason::kBackward);
  }
  for (const auto& other : roster_.members) {
    if (other->pass) {
      enter_paired(*other);
    }
  }
}

// So that the buckets of experts that get no token on this rank are still launched early.
void Sequencer::enter_paired(const Member& member) {
  const std::shared_ptr<Member> paired = member.paired.lock();
  if (const auto sequencer = paired ? paired->sequencer.lock() : nullptr) {
    const Entry entry(*sequencer);
    if (paired->live()) {
      sequencer->enter_backward(*paired);
    }
  }
}

void Sequencer::reached_output(Member& member) {
  // Output hooks fire in torch.autograd.grad() too, which must neither write nor communicate.
  if (!running_graph_accumulates_all() &&
      !(member.live() && member.accumulates_in_running_graph())) {
    member.differentiated = true;
    return;
  }
  enter_backward(member);
  // A direct writer behind this output must come after the zeroing of its slot.
  member.buffer.queue.follow_current_stream();
  if (sync_) {
    sync_->advance(GraphPoint::kOutput, nullptr);
  }
}

void Sequencer::reached_custom_function() {
  const Entry entry(*this);
  if (phase_ == Phase::kSyncing) {
    sync_->advance(GraphPoint::kCustomFunction, nullptr);
  }
}

void Sequencer::outer_task_resumed() {
  const Entry entry(*this);
  watch_.observe(*this);
}

// This must come before the exception reaches the user, who may then zero `.grad`: see
// await_failed_tasks(). The rest of the cleaning can wait for recover().
void Sequencer::task_died(int task) {
  // Whoever holds the lock is recovering already.
  if (const std::unique_lock<std::recursive_mutex> lock(mutex_, std::try_to_lock); lock) {
    for (const auto& member : roster_.members) {
      for (const Param& param : member->buffer.params) {
        param.slot->put_back_grad_hidden_by(task);
      }
    }
  }
}

// Returns whether a sync is now closing.
bool Sequencer::start_ending_backward() {
  check_not_broken();
  if (!watch_.task_ended(*this)) {
    // On a CPU, a nested backward ends on the thread of the node that encloses it.
    TORCH_CHECK(
        !device_.is_cpu() || running_node(),
        "gradbuf: two threads ran backward at once through wrappers of one process group. Run "
        "them one after the other, or give each wrapper its own group.");
    return false;
  }
  for (const auto& member : roster_.members) {
    if (member->live() && member->pass) {
      member->pass->check_direct_writes();
    }
  }
  if (phase_ == Phase::kSyncing) {
    start_closing();
    return true;
  }
  for (const auto& member : roster_.members) {
    if (member->pass) {
      member->close_locally();
    }
  }
  become_idle();
  return false;
}

void Sequencer::add(const std::shared_ptr<Member>& member) {
  const Entry entry(*this);
  require_idle(*member, "Wrapping a model");
  if (!roster_.members.empty()) {
    // An empty sync, so that deleted wrappers leave the roster and cost no opening message.
    run_sync(SyncReason::kFinish);
  }
  // It knows buckets by their addresses, which the new ones may have again.
  history_.clear();
  member->sequencer = self();
  member->attach(member, comm_.world());
  roster_.members.push_back(member);
  // A model that is wrapped later tends to run later in forward, and so earlier in backward.
  for (size_t i = member->buffer.buckets.size(); i-- > 0;) {
    roster_.order.insert(roster_.order.begin(), {member.get(), i});
  }
}

void Sequencer::pair(const std::shared_ptr<Member>& experts, const std::shared_ptr<Member>& dense) {
  const Entry entry(*this);
  experts->experts = true;
  experts->paired = dense;
  dense->paired = experts;
  // Note [Experts follow] needs this group to close after the dense one.
  number_ = sequencers_made++;
}

void Sequencer::retire(Member& member) {
  member.life = std::max(member.life.load(), Member::Life::kRetired);
  // The collector may run this on a thread that the lock's holder is waiting for, such as a comm
  // hook's. Whenever the member is not closed here, become_idle() does it.
  const std::unique_lock<std::recursive_mutex> lock(mutex_, std::try_to_lock);
  if (!lock) {
    return;
  }
  const Entry entry(*this);
  const bool needed = phase_ == Phase::kSyncing && comm_.world() > 1;
  if (depth_ > 1 || needed || (phase_ != Phase::kBroken && watch_.running())) {
    return;
  }
  if (phase_ != Phase::kBroken) {
    recover();
  }
  member.close();
}

bool Sequencer::disconnect() {
  const Entry entry(*this);
  const bool matched = phase_ == Phase::kIdle || phase_ == Phase::kLocal;
  if (phase_ == Phase::kSyncing) {
    phase_ = Phase::kBroken;
    broken_by_ = "it was destroyed or aborted in the middle of a sync";
  }
  comm_.close();
  return matched;
}

void Sequencer::shut_down() {
  const Entry entry(*this);
  disconnect();
  phase_ = Phase::kBroken;
  broken_by_ = "it was shut down";
  sync_.reset();
  for (const auto& member : roster_.members) {
    member->close();
  }
}

// Another thread may abort the group between any two entries.
void Sequencer::check_not_broken() const {
  TORCH_CHECK(
      phase_ != Phase::kBroken,
      "gradbuf: this process group can no longer sync gradients, because ", broken_by_);
}

void Sequencer::check_usable(const Member& member) const {
  check_not_broken();
  TORCH_CHECK(
      member.live(),
      "gradbuf: this wrapper is no longer active: it was deleted on this or another rank, or its "
      "model was wrapped again. Keep a reference to the wrapper for as long as you train.");
}

void Sequencer::require_idle(const Member& member, const char* call) {
  check_usable(member);
  TORCH_CHECK(
      depth_ == 1 && !(inside_backward() && watch_.running()), "gradbuf: ", call,
      " is not possible inside backward.");
  member.refuse_capture();
  recover();
}

// Cleans up after a backward that raised.
void Sequencer::recover() {
  if (phase_ == Phase::kSyncing) {
    TORCH_CHECK(
        comm_.world() == 1,
        "gradbuf: the last backward raised, and the other ranks are waiting for its gradients. "
        "Call abort_step() on this rank before you go on.");
    for (const auto& member : roster_.members) {
      member->receive(comm_);
    }
  }
  if (phase_ != Phase::kIdle) {
    for (const auto& member : roster_.members) {
      member->abandon_pass();
    }
  }
  become_idle();
}

void Sequencer::become_idle() {
  phase_ = Phase::kIdle;
  sync_.reset();
  watch_.reset();
  gradients_seen_ = 0;
  for (const auto& member : roster_.members) {
    if (member->life == Reducer::Life::kRetired) {
      member->close();
    }
  }
}

void Sequencer::while_idle(const Member& member, const char* call, c10::function_ref<void()> act) {
  const Entry entry(*this);
  require_idle(member, call);
  act();
}

// After an error in `step`, the ranks' collectives no longer match.
template <typename Step>
auto Sequencer::or_break(Step&& step) {
  check_not_broken();
  try {
    return step();
  } catch (const std::exception& error) {
    phase_ = Phase::kBroken;
    const auto* const ours = dynamic_cast<const c10::Error*>(&error);
    const std::string cause = ours ? ours->what_without_backtrace() : error.what();
    broken_by_ = "an earlier sync failed: " + cause.substr(0, cause.find('\n'));
    throw;
  }
}

void Sequencer::wait(const Handle& handle) {
  const Entry entry(*this);
  TORCH_CHECK(
      phase_ != Phase::kBroken, "gradbuf: the weights were not all gathered, because ", broken_by_);
  // A rank that was left behind will not come.
  const auto look_back = [this] {
    if (unread_ && comm_.succeeded(unread_->second)) {
      read_unread_opening();
    }
    return false;
  };
  or_break([&] { comm_.wait(handle, look_back); });
}

void Sequencer::go_ahead() {
  begin_sync(SyncReason::kGoingAhead);
  unread_ = sync_->leave_unread();
  become_idle();
}

void Sequencer::read_unread_opening() {
  if (auto unread = std::exchange(unread_, std::nullopt)) {
    unread->first.receive(comm_.wait(unread->second));
    unread->first.check_none_was_left_behind();
  }
}

// Without a backward. It takes over the sync that a failed one left open.
void Sequencer::take_up_sync(SyncReason reason) {
  if (phase_ == Phase::kSyncing) {
    sync_->reason = reason;
  } else {
    begin_sync(reason);
  }
}

void Sequencer::run_sync(SyncReason reason) {
  take_up_sync(reason);
  start_closing();
  announce(close([] { return false; }));
}

void Sequencer::serve_as_joined() {
  const Entry entry(*this);
  for (const auto& member : roster_.members) {
    if (member->live() && member->options.joining != Joining::kNo) {
      require_idle(*member, "join()");
      // Unsynced gradients too: this rank's loop might have zeroed them before its next sync.
      member->zero();
    }
  }
  run_sync(SyncReason::kJoined);
}

void Sequencer::leave_join(Member& member, bool served) {
  const Entry entry(*this);
  require_idle(member, "join()");
  if (served) {
    member.zero();
  }
  member.clock.restart();
}

void Sequencer::begin_sync(SyncReason reason) {
  Timetable::History* const history = comm_.needs_one_order() ? &history_ : nullptr;
  const auto at_custom_function = [weak = std::weak_ptr(self())] {
    if (const auto sequencer = weak.lock()) {
      sequencer->reached_custom_function();
    }
  };
  or_break([&] {
    read_unread_opening();
    const bool sealed = std::exchange(sealed_, false);
    sync_.emplace(reason, roster_, comm_, device_, sealed, patience_, history, at_custom_function);
  });
  phase_ = Phase::kSyncing;
}

void Sequencer::start_closing() {
  or_break([&] { sync_->start_closing(); });
}

bool Sequencer::launch_what_is_ready() {
  return or_break([&] { return sync_->launch_what_is_ready(); });
}

Sync::Outcome Sequencer::close(const Communicator::Meanwhile& serve_others) {
  Sync::Outcome outcome = or_break([&] { return sync_->close(serve_others); });
  become_idle();
  return outcome;
}

void Sequencer::announce(const Sync::Outcome& outcome) {
  TORCH_CHECK(outcome.fault.empty(), outcome.fault);
  for (const auto& member : outcome.took_part) {
    if (!outcome.aborted_by.empty() && member->live() && !member->experts) {
      member->buffer.engine.step_aborted(outcome.aborted_by);
    }
  }
}

} // namespace gradbuf
