// Where gradbuf touches the autograd graph.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

namespace gradbuf {

class Reducer;
class Sequencer;

using torch::autograd::Node;
// std::shared_ptr in torch 2.11, c10::intrusive_ptr from 2.13.
using NodePtr = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

// Weak, since a graph may outlive the wrapper.
struct Route {
  std::weak_ptr<Sequencer> sequencer;
  std::weak_ptr<Reducer> reducer;

  template <typename Call>
  void deliver(Call&& call) const {
    const auto live_sequencer = sequencer.lock();
    const auto live_reducer = reducer.lock();
    if (live_sequencer && live_reducer) {
      call(*live_sequencer, *live_reducer);
    }
  }
};

// The pair of hooks around one parameter's AccumulateGrad node.
class Tap {
 public:
  // Hooks the parameter's node unless that is done. `.to()` gives a parameter a new one.
  void attach(const at::Tensor& param, const Route& route, size_t slot);
  void detach(const at::Tensor& param);

  Node* node() const {
    return node_.get();
  }
  // Whether the running graph lists the node, and will run it.
  bool announced() const;
  // Whether the running backward names the parameter in `inputs=`.
  bool named_as_input() const;

 private:
  NodePtr node_;
  // The address of `node_`, shared with just one hook, which reads it without the lock.
  std::shared_ptr<std::atomic<Node*>> tapped_ = std::make_shared<std::atomic<Node*>>(nullptr);
  const void* pre_hook_ = nullptr;
  uintptr_t post_hook_ = 0;
};

// The nodes behind a wrapper's outputs. A backward that includes one involves the wrapper even if
// it reaches no parameter, and syncs if that forward ran outside no_sync().
class OutputMarks {
 public:
  void add(const at::Tensor& output, bool sync, const Route& route);
  // Whether any mark in the running graph asks for a sync; nothing if none is in it.
  std::optional<bool> sync_in_running_graph() const;

 private:
  struct Mark {
    Node* node;
    bool sync;
  };

  // Each node owns its mark, so a live mark's address cannot be another node's.
  std::vector<std::weak_ptr<const Mark>> marks_;
};

// The nodes that hand gradients to each accumulator. It walks each graph once, when first asked.
class Feeders {
 public:
  // Whether those of the current accumulator are all fused layers, given that `writes` torch
  // operations were seen on its `main_grad`. Raw kernels leave none, and must be of one class.
  bool all_wrote_directly(int64_t writes);

 private:
  int task_ = -1;
  std::unordered_map<const Node*, std::vector<const Node*>> by_accumulator_;
};

// False in torch.autograd.grad() and under `inputs=`.
bool running_graph_accumulates_all();
// Whether the running graph has a custom Function, which might start a nested backward.
bool running_graph_may_nest();
// Equal on ranks whose running graphs have the same nodes in the same order, feed the same of these
// accumulators, and have got equally far.
uint64_t running_graph_fingerprint(const std::vector<Node*>& accumulators);
// Of those in the running graph that are still to come.
void before_each_custom_function(const std::function<void()>& call);

} // namespace gradbuf
