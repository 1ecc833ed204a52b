// Questions about the autograd graph that is running on this thread.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>

namespace gradbuf {

using torch::autograd::Node;
// std::shared_ptr in torch 2.11, c10::intrusive_ptr from 2.13.
using NodePtr = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

// Each call of backward() or grad(), a nested one too, is a graph task with an id of its own.
constexpr int kNoTask = -1;

inline int running_task() {
  return torch::autograd::get_current_graph_task_id();
}

inline Node* running_node() {
  return torch::autograd::get_current_node().get();
}

// All nodes of the running graph except its root.
inline const std::unordered_set<Node*>& running_graph_nodes() {
  return *torch::autograd::get_current_graph_task_nodes_in_graph();
}

// False in torch.autograd.grad() and under `inputs=`.
bool running_graph_accumulates_all();
// Whether `inputs=` leads through the node.
bool running_graph_asks_for(Node* node);
bool running_graph_runs(Node* node);
bool is_custom_function(const Node* node);
// Whether the running graph has a custom Function, which might start a nested backward.
bool running_graph_may_nest();
// Equal on ranks whose running graphs have the same nodes in the same order, feed the same of these
// AccumulateGrad nodes, and have got equally far.
uint64_t running_graph_fingerprint(const std::vector<Node*>& accumulate_grads);

// The nodes that hand gradients to each AccumulateGrad. It walks each graph once, when first asked.
class GradProducers {
 public:
  // Whether those of the running node are all direct writers, given that `writes` torch
  // operations were seen on its `main_grad`. Raw kernels leave none, and must be of one class.
  bool all_wrote_directly(int64_t writes);

 private:
  int task_ = kNoTask;
  std::unordered_map<const Node*, std::vector<const Node*>> by_consumer_;
};

} // namespace gradbuf
