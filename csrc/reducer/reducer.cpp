#include "reducer/reducer.h"

#include <ATen/record_function.h>

#include <map>
#include <set>

#include "reducer/late.h"

namespace gradbuf {

Reducer::Reducer(Buffer buffer, bool publishes_grad, int64_t divisor, at::ScalarType wire)
    : buffer(std::move(buffer)),
      publishes_grad_(publishes_grad),
      wire_(wire),
      averaging_{1, divisor},
      policy_(options, /*forward_decides=*/publishes_grad) {}

void Reducer::attach(std::weak_ptr<GradListener> listener, int world) {
  listener_ = std::move(listener);
  averaging_.ranks = world;
  buffer.queue.follow_current_stream();
  hook_parameters();
}

void Reducer::hook_parameters() {
  for (size_t i = 0; i < buffer.params.size(); ++i) {
    buffer.prefetch_ahead(i, +1);
    buffer.params[i].hooks.attach(buffer.params[i].slot->leaf(), listener_, i);
  }
}

void Reducer::close() {
  life = Life::kClosed;
  abandon_pass();
  carried_.clear();
  buffer.close();
}

// A replay would run none of our hooks, and would read tables that have been freed.
void Reducer::refuse_capture() const {
  if (!buffer.queue.device().is_cpu()) {
    buffer.engine.refuse_capture();
  }
}

// Inside a pass, the stand-ins are ahead of their outer parameters.
void Reducer::read_outer_grads() const {
  if (buffer.engine.read_outer_grads && live() && !pass) {
    buffer.engine.read_outer_grads();
  }
}

bool Reducer::trainable() const {
  return any_of(buffer.params, [](const Param& p) { return p.slot->leaf().requires_grad(); });
}

bool Reducer::has_unsynced_gradients() const {
  read_outer_grads();
  return any_of(buffer.params, [this](const Param& p) { return p.slot->needs_sync(last_pass_); });
}

bool Reducer::edited_since_early_sync() const {
  const auto edited = [](const Param& param) {
    const GradStatus status = param.slot->grad_status(/*differentiated=*/false);
    return status.published && (status.changed || !param.slot->has_grad());
  };
  return early_sync_ == EarlySync::kEditedSince ||
      (early_sync_ == EarlySync::kMade && !pass && any_of(buffer.params, edited));
}

Reducer::Grads Reducer::grads(const std::vector<size_t>& slots) const {
  read_outer_grads();
  Grads grads{last_pass_ == LastPass::kLocal};
  for (const size_t i : slots) {
    if (const Slot& slot = buffer.slot(i); slot.has_grad()) {
      const GradStatus status = slot.grad_status(differentiated);
      grads.present = true;
      grads.changed |= status.changed;
      grads.assigned |= status.is_new || !(status.published || grads.left_local);
    }
  }
  return grads;
}

// A layer may add into such a parameter's `main_grad` before any hook of ours has run.
void Reducer::allocate_unfrozen_writers() {
  for (size_t i = 0; i < buffer.params.size(); ++i) {
    if (!buffer.params[i].bucket && (buffer.slot(i).direct || !publishes_grad_)) {
      buffer.allocate_provisionally(i);
    }
  }
}

void Reducer::prepare_forward() {
  refuse_capture();
  options.sync_next_backward = false;
  buffer.queue.follow_training_stream();
  read_outer_grads();
  buffer.require_memory();
  if (options.sharded) {
    buffer.renew_sharded_grads();
  }
  hook_parameters();
  allocate_unfrozen_writers();
  const bool stepped = clock.stepped_since_last_pass();
  buffer.for_each_allocated([&](Slot& slot) { slot.before_forward(stepped, buffer.queue); });
}

void Reducer::zero() {
  abandon_pass();
  if (!live()) {
    return;
  }
  buffer.queue.follow_training_stream();
  if (std::exchange(last_pass_, LastPass::kNone) != LastPass::kNone && !publishes_grad_) {
    clock.count_zeroing();
  }
  if (early_sync_ == EarlySync::kMade) {
    early_sync_ = EarlySync::kEditedSince;
  }
  allocate_unfrozen_writers();
  carried_.clear();
  buffer.zero();
}

void Reducer::drop_step() {
  zero();
  clock.restart();
  early_sync_ = EarlySync::kNone;
}

// Whether nothing has happened since the sync, as in most steps. Asking takes a fraction of a pass.
bool Reducer::is_up_to_date() const {
  const auto behind = [](const Param& param) {
    return param.hooks.lost_one() || !param.slot->is_up_to_date();
  };
  return last_pass_ == LastPass::kSynced && early_sync_ == EarlySync::kNone && !differentiated &&
      options.joining == Joining::kNo && !any_of(buffer.params, behind);
}

void Reducer::catch_up_with_grad() {
  // The last sync may have ended on another stream; see Options::finishes_later.
  buffer.queue.follow_current_stream();
  if (publishes_grad_ && is_up_to_date()) {
    launches_at_open_ = buffer.queue.launches();
    ++clock.passes;
  } else if (publishes_grad_) {
    open(Pass::Kind::kReading, /*before_any_layer=*/true);
    close_locally();
  }
}

void Reducer::resume_local_sums() {
  if (last_pass_ != LastPass::kLocal) {
    open(Pass::Kind::kLocal, /*before_any_layer=*/true);
    close_locally();
  }
}

bool Reducer::accumulates_in_running_graph() const {
  return running_graph_accumulates_all() ||
      any_of(buffer.params, [](const Param& p) { return running_graph_asks_for(p.hooks.node()); });
}

bool Reducer::in_running_graph() const {
  if (policy_.outputs.sync_in_running_graph().has_value()) {
    return accumulates_in_running_graph();
  }
  return any_of(buffer.params, [](const Param& p) { return running_graph_runs(p.hooks.node()); });
}

void Reducer::open(Pass::Kind kind, bool before_any_layer) {
  WriteQueue& queue = buffer.queue;
  queue.follow_current_stream();
  read_outer_grads();
  buffer.require_memory();
  launches_at_open_ = queue.launches();
  hook_parameters();
  if (edited_since_early_sync()) {
    early_sync_ = EarlySync::kEditedSince;
  }
  // Should a slot raise below, local sums must still count as unsynced.
  const bool was_local = last_pass_ == LastPass::kLocal;
  last_pass_ = was_local ? LastPass::kLocal : LastPass::kNone;
  if (options.sharded) {
    buffer.renew_sharded_grads();
  }
  const bool joining = options.joining != Joining::kNo;
  // Opening a slot forgets whether its `.grad` is the result of a sync.
  const auto means = joining ? slots_with_means(buffer, differentiated) : std::vector<Slot*>();
  // First for all slots: one parameter's old `.grad` may have been handed to another.
  for (size_t i = 0; i < buffer.params.size(); ++i) {
    buffer.params[i].slot->unshare_old_grad();
    buffer.allocate_provisionally(i);
  }
  const bool reading = kind == Pass::Kind::kReading;
  const PassStart start{
      reading ? Averaging() : averaging_, before_any_layer, differentiated,
      /*may_merge_later=*/!reading && !joining};
  buffer.for_each_allocated([&](Slot& slot) {
    slot.check_not_turned_complex();
    slot.open(start, queue);
  });
  if (!reading) {
    buffer.for_each_allocated([&](Slot& slot) { slot.resume_sum(averaging_, queue); });
  }
  if (!publishes_grad_) {
    buffer.for_each_allocated([&](Slot& slot) { slot.absorb_grad(queue); });
  }
  if (joining && was_local) {
    carried_.drop_zeroed();
  } else {
    carried_.remember(means);
  }
  pass.emplace(kind, buffer, averaging_.divisor, options.has_comm_hook, publishes_grad_);
  ++clock.passes;
}

// Without the wrapper's outputs in it, the running graph may itself be a nested one.
void Reducer::expect_gradients(bool has_forward) {
  pass->expect_gradients(/*cautious=*/!has_history_ && (!has_forward || running_graph_may_nest()));
}

void Reducer::open_for_backward() {
  refuse_capture();
  ++clock.backwards;
  const std::optional<bool> forward = policy_.outputs.sync_in_running_graph();
  const bool syncs = policy_.opening_graph_syncs(forward);
  open(syncs || staging ? Pass::Kind::kSync : Pass::Kind::kLocal, forward.has_value());
  pass->asked = syncs;
  expect_gradients(forward.has_value());
}

bool Reducer::sync_if_nested_graph_asks() {
  if (staging) {
    pass->asked = pass->asked || policy_.nested_graph_syncs();
    return false;
  }
  if (!in_pass(Pass::Kind::kLocal) || !policy_.nested_graph_syncs()) {
    return false;
  }
  pass->asked = true;
  pass->kind = Pass::Kind::kSync;
  expect_gradients(policy_.outputs.sync_in_running_graph().has_value());
  return true;
}

void Reducer::open_for_sync(bool in_backward) {
  if (!pass) {
    open(Pass::Kind::kSync, /*before_any_layer=*/true);
    if (in_backward) {
      expect_gradients(/*has_forward=*/true);
    }
  }
  pass->kind = Pass::Kind::kSync;
}

void Reducer::open_to_abort() {
  if (!syncing()) {
    // Zeroing first leaves nothing in `.grad` for the pass to object to.
    zero();
    open_for_sync(/*in_backward=*/false);
  }
}

void Reducer::launch(size_t index, Bucket::State when, Communicator& comm) {
  Bucket& bucket = buffer.buckets[index];
  RECORD_USER_SCOPE(bucket.label);
  pass.value().prepare(bucket, when);
  comm.wait_until_free();
  if (staging) {
    bucket.reduction = staging->launch(buffer, bucket, comm);
  } else if (pass->hooked) {
    bucket.reduction = buffer.engine.run_comm_hook(buffer.grad_bucket(index));
  } else {
    bucket.reduction = launch_reduction(bucket.flat, wire_, options.sharded, bucket.uneven, comm);
  }
  comm.follow(bucket.reduction);
  bucket.state = when;
}

// A device library connects each of its algorithms at first use, and blocks until every rank is
// there. Inside backward, that could be a rank that is waiting for us in another collective.
void Reducer::rehearse(Communicator& comm) {
  if (!comm.waits_on_stream()) {
    return;
  }
  buffer.queue.follow_current_stream();
  if (staging) {
    return staging->rehearse(buffer, comm);
  }
  std::set<std::tuple<int64_t, at::ScalarType, Bounds>> kinds;
  for (const Bucket& bucket : buffer.buckets) {
    const int64_t numel = bucket.flat.numel();
    if (numel > 0 && kinds.emplace(numel, bucket.flat.scalar_type(), bucket.uneven).second) {
      // Zeros sum to zeros, so a bucket that holds nothing else needs no copy.
      const auto [least, most] = at::aminmax(bucket.flat);
      const bool zero = least.item<double>() == 0 && most.item<double>() == 0;
      const at::Tensor zeros = zero ? bucket.flat : at::zeros_like(bucket.flat);
      comm.wait_until_free();
      launch_reduction(zeros, wire_, options.sharded, bucket.uneven, comm)->wait();
    }
  }
}

void Reducer::receive(Communicator& comm, const Use* uses) {
  buffer.queue.follow_current_stream();
  std::map<at::ScalarType, std::vector<Accumulator*>> sums;
  for (size_t i = 0; uses && !staging && i < buffer.params.size(); ++i) {
    if (Accumulator& sum = buffer.slot(i).sum; uses[i] == Use::kLate) {
      sums[sum.values().scalar_type()].push_back(&sum);
    }
  }
  std::vector<LateGradients> late;
  for (auto& [dtype, slots] : sums) {
    late.emplace_back(std::move(slots), averaging_.divisor, buffer.queue, comm);
  }
  for (Bucket& bucket : buffer.buckets) {
    bucket.wait();
  }
  for (LateGradients& gradients : late) {
    gradients.add_to_slots(buffer.queue, comm);
  }
  if (uses && staging) {
    staging->finish_sync(buffer, uses, comm);
  }
}

void Reducer::close_locally() {
  if (!live()) {
    return abandon_pass();
  }
  buffer.queue.follow_current_stream();
  buffer.for_each_allocated([this](Slot& slot) {
    slot.sum.merge_now(buffer.queue);
    slot.sum.zero_if_stale(buffer.queue);
  });
  publish(nullptr);
}

void Reducer::close_synced(const Use* uses, int joined, bool complete) {
  if (!live()) {
    return abandon_pass();
  }
  const auto ranks = static_cast<double>(averaging_.ranks);
  if (joined > 0 && options.joining == Joining::kDivideByWorld) {
    carried_.add_back(joined / ranks);
  } else if (joined > 0 && options.joining == Joining::kDivideByActive) {
    for (const Bucket& bucket : buffer.buckets) {
      bucket.flat.mul_(ranks / (ranks - joined));
    }
  }
  carried_.clear();
  for (size_t i = 0; pass.value().hooked && i < buffer.params.size(); ++i) {
    if (uses[i] < Use::kUsed && buffer.slot(i).sum.allocated()) {
      // A lossy hook, such as batched PowerSGD, spreads its error over the whole bucket.
      buffer.slot(i).sum.values().zero_();
    }
  }
  publish(uses);
  if (complete) {
    early_sync_ = EarlySync::kNone;
  } else if (staging) {
    last_pass_ = LastPass::kLocal;
  } else {
    early_sync_ = std::max(early_sync_, EarlySync::kMade);
  }
}

void Reducer::publish(const Use* uses) {
  pass.value().publish(uses);
  if (buffer.engine.write_outer_grads) {
    buffer.engine.write_outer_grads();
  }
  has_history_ |= any_of(buffer.buckets, [](const Bucket& b) { return b.filled_at > 0; });
  last_pass_ = in_pass(Pass::Kind::kLocal) ? LastPass::kLocal : LastPass::kSynced;
  differentiated = false;
  pass.reset();
}

// By Note [.grad is the truth], no slot needs to be undone.
void Reducer::abandon_pass() {
  buffer.queue.drop();
  if (pass) {
    last_pass_ = LastPass::kLocal;
  }
  for (const Param& param : buffer.params) {
    param.slot->forget_pass();
  }
  pass.reset();
}

} // namespace gradbuf
