#include "hooks.h"

#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <typeinfo>
#include <unordered_map>

#include "pre_hook.h"
#include "sequencer.h"

namespace gradbuf {
namespace {

using torch::autograd::variable_list;

bool running_graph_runs(Node* node) {
  if (torch::autograd::get_current_graph_task_nodes_in_graph()->count(node) == 0) {
    return false;
  }
  const auto& plan = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan.find(node);
  return plan.empty() || (found != plan.end() && found->second.needed_);
}

bool is_custom(const Node* node) {
  // Node::name() would take the GIL.
  const char* type = typeid(*node).name();
  return std::strstr(type, "PyNode") != nullptr || std::strstr(type, "CppNode") != nullptr;
}

// It lives on the parameter, so it outlasts the node, and it runs before the node's own hooks. That
// is our only way into a backward if `.to()` replaced every node and the wrapper was not called.
struct Sentinel final : torch::autograd::FunctionPreHook {
  Sentinel(Route route, std::shared_ptr<std::atomic<Node*>> tapped)
      : route(std::move(route)), tapped(std::move(tapped)) {}
  variable_list operator()(const variable_list& grads) override {
    if (torch::autograd::get_current_node().get() != *tapped) {
      route.deliver([](Sequencer& sequencer, Reducer& reducer) {
        sequencer.reached_new_accumulator(reducer);
      });
    }
    return grads;
  }

  Route route;
  std::shared_ptr<std::atomic<Node*>> tapped;
};

auto find_sentinel(
    std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>& hooks,
    const std::shared_ptr<std::atomic<Node*>>& tapped) {
  return std::find_if(hooks.begin(), hooks.end(), [&tapped](const auto& hook) {
    const auto* const sentinel = dynamic_cast<const Sentinel*>(hook.get());
    return sentinel && sentinel->tapped == tapped;
  });
}

NodePtr accumulator_even_if_frozen(const at::Tensor& param) {
  // A frozen parameter has no node. One made now is found again once it is unfrozen, for as long as
  // we own it, so that its very first gradient is seen.
  const bool trainable = param.requires_grad();
  param.set_requires_grad(true);
  NodePtr node = torch::autograd::impl::grad_accumulator(param);
  param.set_requires_grad(trainable);
  return node;
}

} // namespace

void Tap::attach(const at::Tensor& param, const Route& route, size_t slot) {
  // Tensor.register_hook() clears this list, so the sentinel may need putting back.
  if (tapped_.use_count() == 1) {
    torch::autograd::impl::materialize_autograd_meta(param);
    torch::autograd::impl::hooks(param).push_back(std::make_unique<Sentinel>(route, tapped_));
  }
  if (node_ && torch::autograd::impl::try_get_grad_accumulator(param) == node_) {
    return;
  }
  // An earlier node keeps its hooks: a graph that is still to be run may hold it.
  node_ = accumulator_even_if_frozen(param);
  *tapped_ = node_.get();
  auto before = pre_hook([route, slot] {
    route.deliver([&](Sequencer& sequencer, Reducer& reducer) {
      sequencer.before_accumulate(reducer, slot);
    });
  });
  pre_hook_ = before.get();
  node_->add_pre_hook(std::move(before));
  post_hook_ = node_->add_post_hook(
      std::make_unique<torch::autograd::utils::LambdaPostHook>(
          [route, slot](const variable_list& outputs, const variable_list& inputs) {
            route.deliver([&](Sequencer& sequencer, Reducer& reducer) {
              sequencer.after_accumulate(reducer, slot, !inputs.empty() && inputs[0].defined());
            });
            return outputs;
          }));
}

void Tap::detach(const at::Tensor& param) {
  if (!node_) {
    return;
  }
  auto& hooks = node_->pre_hooks();
  const auto ours = [this](const auto& hook) { return hook.get() == pre_hook_; };
  hooks.erase(std::remove_if(hooks.begin(), hooks.end(), ours), hooks.end());
  node_->del_post_hook(post_hook_);
  node_.reset();

  auto& on_param = torch::autograd::impl::hooks(param);
  if (const auto sentinel = find_sentinel(on_param, tapped_); sentinel != on_param.end()) {
    on_param.erase(sentinel);
  }
}

bool Tap::announced() const {
  return running_graph_runs(node_.get());
}

bool Tap::named_as_input() const {
  const auto& plan = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan.find(node_.get());
  return found != plan.end() && found->second.needed_;
}

void OutputMarks::add(const at::Tensor& output, bool sync, const Route& route) {
  if (marks_.size() == marks_.capacity()) {
    const auto gone = [](const auto& mark) { return mark.expired(); };
    marks_.erase(std::remove_if(marks_.begin(), marks_.end(), gone), marks_.end());
  }
  // An in-place change to a view drops the view's node from the graph, but not its base's.
  const at::Tensor& base = output.is_view() ? at::Tensor(output._base()) : output;
  for (const NodePtr& node : {output.grad_fn(), output.is_view() ? base.grad_fn() : NodePtr()}) {
    if (node) {
      auto mark = std::make_shared<const Mark>(Mark{node.get(), sync});
      marks_.push_back(mark);
      node->add_pre_hook(pre_hook([route, mark] {
        route.deliver(
            [](Sequencer& sequencer, Reducer& reducer) { sequencer.reached_output(reducer); });
      }));
    }
  }
}

std::optional<bool> OutputMarks::sync_in_running_graph() const {
  const auto& nodes = *torch::autograd::get_current_graph_task_nodes_in_graph();
  // The list lacks the root of the graph.
  const NodePtr current = torch::autograd::get_current_node();
  std::optional<bool> sync;
  for (const auto& weak : marks_) {
    const auto mark = weak.lock();
    if (mark && (mark->node == current.get() || nodes.count(mark->node) > 0)) {
      sync = sync.value_or(false) || mark->sync;
    }
  }
  return sync;
}

bool Feeders::all_wrote_directly(int64_t writes) {
  const int task = torch::autograd::get_current_graph_task_id();
  if (std::exchange(task_, task) != task) {
    by_accumulator_.clear();
    for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      for (const auto& edge : node->next_edges()) {
        if (edge.is_valid() && edge.function->num_outputs() == 0) {
          by_accumulator_[edge.function.get()].push_back(node);
        }
      }
    }
  }
  const auto& nodes = by_accumulator_[torch::autograd::get_current_node().get()];
  if (nodes.size() <= 1) {
    return true;
  }
  if (writes > 0) {
    return writes >= static_cast<int64_t>(nodes.size()) &&
        std::all_of(nodes.begin(), nodes.end(), is_custom);
  }
  const auto like_first = [&](const Node* node) { return node->name() == nodes[0]->name(); };
  return std::all_of(nodes.begin(), nodes.end(), like_first);
}

bool running_graph_accumulates_all() {
  return torch::autograd::get_current_graph_task_exec_info()->empty();
}

bool running_graph_may_nest() {
  const auto& nodes = *torch::autograd::get_current_graph_task_nodes_in_graph();
  const NodePtr current = torch::autograd::get_current_node();
  return (current && is_custom(current.get())) ||
      std::any_of(nodes.begin(), nodes.end(), is_custom);
}

uint64_t running_graph_fingerprint(const std::vector<Node*>& accumulators) {
  // The engine runs the ready node that was made last. Accumulators have no edges, and run at once.
  std::vector<Node*> nodes;
  for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    if (node->num_outputs() > 0 && running_graph_runs(node)) {
      nodes.push_back(node);
    }
  }
  std::sort(nodes.begin(), nodes.end(), [](const Node* a, const Node* b) {
    return a->sequence_nr() < b->sequence_nr();
  });
  std::unordered_map<const Node*, uint64_t> labels(nodes.size() + accumulators.size());
  uint64_t label = 0;
  for (Node* accumulator : accumulators) {
    ++label;
    if (running_graph_runs(accumulator)) {
      labels[accumulator] = label;
    }
  }
  for (const Node* node : nodes) {
    labels[node] = ++label;
  }
  uint64_t hash = 0;
  const auto mix = [&hash](uint64_t value) { hash = c10::twang_mix64(hash ^ value); };
  mix(labels[torch::autograd::get_current_node().get()]);
  for (const Node* node : nodes) {
    mix(std::hash<std::string_view>()(typeid(*node).name()));
    for (const auto& edge : node->next_edges()) {
      mix(labels[edge.function.get()]);
    }
  }
  return hash;
}

void before_each_custom_function(const std::function<void()>& call) {
  for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    // The current node's hooks are running, so their list must not grow.
    if (is_custom(node) && node != torch::autograd::get_current_node().get()) {
      node->add_pre_hook(pre_hook(call));
    }
  }
}

} // namespace gradbuf
