// The hooks that gradbuf puts into autograd's graphs.
#pragma once

#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <atomic>

#include "torch_internals/graph.h"

namespace gradbuf {

enum class GradEvent {
  kOutput,       // backward has reached an output of the wrapper
  kUnhookedNode, // a parameter has a new AccumulateGrad node, which is about to run
  kSharedMemory, // the gradient that comes next lies in memory that someone else may write
  kBeforeAccumulate,
  kAfterAccumulate,
  kAfterAccumulateNothing, // the node ran with an undefined gradient
};

// Receives one wrapper's events. Hooks hold it weakly, since a graph may outlive the wrapper.
class GradListener {
 public:
  virtual ~GradListener() = default;
  virtual void on(GradEvent event, size_t slot) = 0;
  // Note [Past AccumulateGrad]
  // Where that node would only hand a gradient over, and no other hook would see it do so, this
  // comes first. If it returns true, the node gets nothing and neither of its events follows.
  virtual bool take(size_t slot, const at::Tensor& grad) = 0;
};

// The pair of hooks around one parameter's AccumulateGrad node.
class AccumulateGradHooks {
 public:
  // Hooks the parameter's node unless that is done. `.to()` gives a parameter a new one.
  void attach(const at::Tensor& param, const std::weak_ptr<GradListener>& listener, size_t slot);
  void detach(const at::Tensor& param);
  Node* node() const {
    return node_.get();
  }
  // Tensor.register_hook() clears the list that has one of them.
  bool lost_one() const {
    return hooked_.use_count() == 1;
  }
  // What running the node reads.
  void prefetch() const;

 private:
  NodePtr node_;
  // The address of `node_`, shared with just one hook, which reads it without the lock.
  std::shared_ptr<std::atomic<Node*>> hooked_ = std::make_shared<std::atomic<Node*>>(nullptr);
  const void* pre_hook_ = nullptr;
  uintptr_t post_hook_ = 0;
};

// The nodes behind a wrapper's outputs. A backward that includes one involves the wrapper even if
// it reaches no parameter, and syncs if that forward ran outside no_sync().
class OutputMarks {
 public:
  void add(const at::Tensor& output, bool sync, const std::weak_ptr<GradListener>& listener);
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

// Has `call` run before each custom Function that the running graph has yet to run.
void before_each_custom_function(const std::function<void()>& call);

// A node pre-hook that calls `call()` and leaves the gradients alone.
template <typename Call>
std::unique_ptr<torch::autograd::FunctionPreHook> pre_hook(Call call) {
  struct Hook final : torch::autograd::FunctionPreHook {
    explicit Hook(Call call) : call(std::move(call)) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& in) override {
      call();
      return in;
    }
    Call call;
  };
  return std::make_unique<Hook>(std::move(call));
}

// The same after a node. `call(inputs)` gets the gradients that the node was given.
template <typename Call>
std::unique_ptr<torch::autograd::FunctionPostHook> post_hook(Call call) {
  return std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [call](const auto& outputs, const auto& inputs) {
        call(inputs);
        return outputs;
      });
}

} // namespace gradbuf
