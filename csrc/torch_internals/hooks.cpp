#include "torch_internals/hooks.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "containers.h"
#include "torch_internals/prefetch.h"
#include "torch_internals/tensors.h"

namespace gradbuf {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::variable_list;

void notify(const std::weak_ptr<GradListener>& weak, GradEvent event, size_t slot = 0) {
  if (const auto listener = weak.lock()) {
    listener->on(event, slot);
  }
}

// It lives on the parameter, so it outlasts the node, and it runs before the node's own hooks. That
// is our only way into a backward if `.to()` replaced every node and the wrapper was not called.
struct NewNodeHook final : torch::autograd::FunctionPreHook {
  NewNodeHook(std::weak_ptr<GradListener> listener, std::shared_ptr<std::atomic<Node*>> hooked)
      : listener(std::move(listener)), hooked(std::move(hooked)) {}
  variable_list operator()(const variable_list& grads) override {
    if (running_node() != *hooked) {
      notify(listener, GradEvent::kUnhookedNode);
    }
    return grads;
  }

  std::weak_ptr<GradListener> listener;
  std::shared_ptr<std::atomic<Node*>> hooked;
};

// Set for the hook after the node, which runs next on this thread.
thread_local const Node* bypassed = nullptr;

struct BeforeAccumulate final : torch::autograd::FunctionPreHook {
  BeforeAccumulate(std::weak_ptr<GradListener> listener, size_t slot, Node* node)
      : listener(std::move(listener)), slot(slot), node(static_cast<AccumulateGrad*>(node)) {}

  variable_list operator()(const variable_list& grads) override {
    bypassed = nullptr;
    if (const auto receiver = listener.lock()) {
      // AccumulateGrad copies a gradient that has other users, but not a view of one.
      if (grads[0].defined() && shares_memory(grads[0]) && has_no_other_user(grads[0], 1)) {
        receiver->on(GradEvent::kSharedMemory, slot);
      }
      if (only_hands_over(grads[0]) && receiver->take(slot, grads[0])) {
        bypassed = node;
        return variable_list(1);
      }
      receiver->on(GradEvent::kBeforeAccumulate, slot);
    }
    return grads;
  }

  // It would copy a gradient that has other users, since they might change it before it is read.
  bool only_hands_over(const at::Tensor& grad) const {
    const at::Tensor& param = node->variable;
    return node->pre_hooks().size() == 1 && node->post_hooks().size() == 1 &&
        !torch::autograd::impl::post_acc_grad_hooks(param) && param.requires_grad() &&
        param.is_leaf() && !at::GradMode::is_enabled() && grad.defined() && !grad.requires_grad() &&
        has_no_other_user(grad, 1);
  }

  std::weak_ptr<GradListener> listener;
  size_t slot;
  // It owns this hook.
  AccumulateGrad* node;
};

NodePtr accumulate_grad_even_if_frozen(const at::Tensor& param) {
  // A frozen parameter has no node. One made now is found again once it is unfrozen, for as long as
  // we own it, so that its very first gradient is seen.
  const bool trainable = param.requires_grad();
  param.set_requires_grad(true);
  NodePtr node = torch::autograd::impl::grad_accumulator(param);
  param.set_requires_grad(trainable);
  return node;
}

} // namespace

void AccumulateGradHooks::attach(
    const at::Tensor& param, const std::weak_ptr<GradListener>& listener, size_t slot) {
  if (lost_one()) {
    torch::autograd::impl::materialize_autograd_meta(param);
    torch::autograd::impl::hooks(param).push_back(std::make_unique<NewNodeHook>(listener, hooked_));
  }
  if (node_ && torch::autograd::impl::try_get_grad_accumulator(param) == node_) {
    return;
  }
  // An earlier node keeps its hooks: a graph that is still to be run may hold it.
  node_ = accumulate_grad_even_if_frozen(param);
  *hooked_ = node_.get();
  auto before = std::make_unique<BeforeAccumulate>(listener, slot, node_.get());
  pre_hook_ = before.get();
  node_->add_pre_hook(std::move(before));
  post_hook_ = node_->add_post_hook(post_hook([=, node = node_.get()](const variable_list& grads) {
    if (std::exchange(bypassed, nullptr) == node) {
      return;
    }
    const bool any = !grads.empty() && grads[0].defined();
    notify(listener, any ? GradEvent::kAfterAccumulate : GradEvent::kAfterAccumulateNothing, slot);
  }));
}

void AccumulateGradHooks::prefetch() const {
  prefetch_object(static_cast<const AccumulateGrad*>(node_.get()));
  prefetch_object(static_cast<const BeforeAccumulate*>(pre_hook_));
  prefetch_object(reinterpret_cast<const torch::autograd::utils::LambdaPostHook*>(post_hook_));
  prefetch_object(hooked_.get());
}

void AccumulateGradHooks::detach(const at::Tensor& param) {
  if (!node_) {
    return;
  }
  erase_where(node_->pre_hooks(), [this](const auto& hook) { return hook.get() == pre_hook_; });
  node_->del_post_hook(post_hook_);
  node_.reset();
  erase_where(torch::autograd::impl::hooks(param), [this](const auto& hook) {
    const auto* const ours = dynamic_cast<const NewNodeHook*>(hook.get());
    return ours && ours->hooked == hooked_;
  });
}

void OutputMarks::add(
    const at::Tensor& output, bool sync, const std::weak_ptr<GradListener>& listener) {
  if (marks_.size() == marks_.capacity()) {
    erase_where(marks_, [](const auto& mark) { return mark.expired(); });
  }
  // An in-place change to a view drops the view's node from the graph, but not its base's.
  const at::Tensor& base = output.is_view() ? at::Tensor(output._base()) : output;
  for (const NodePtr& node : {output.grad_fn(), output.is_view() ? base.grad_fn() : NodePtr()}) {
    if (node) {
      auto mark = std::make_shared<const Mark>(Mark{node.get(), sync});
      marks_.push_back(mark);
      node->add_pre_hook(pre_hook([listener, mark] { notify(listener, GradEvent::kOutput); }));
    }
  }
}

std::optional<bool> OutputMarks::sync_in_running_graph() const {
  std::optional<bool> sync;
  for (const auto& weak : marks_) {
    const auto mark = weak.lock();
    if (mark && (mark->node == running_node() || running_graph_nodes().count(mark->node) > 0)) {
      sync = sync.value_or(false) || mark->sync;
    }
  }
  return sync;
}

void before_each_custom_function(const std::function<void()>& call) {
  for (Node* node : running_graph_nodes()) {
    // The running node's hooks are being called, so their list must not grow.
    if (is_custom_function(node) && node != running_node()) {
      node->add_pre_hook(pre_hook(call));
    }
  }
}

} // namespace gradbuf
